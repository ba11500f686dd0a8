// The micro-kernels that only paired products use.
#pragma once

#include "cpu/kernels/kernels.h"

namespace tailfuse::cpu::paired {

inline constexpr int kMostTermsInPass = 256;
inline constexpr int kTermsAtOnce = 4;  // Both operands are padded with zeros to a multiple.

// The rows that the micro-kernel takes at once, with two vectors of sums for each.
constexpr int chunk_rows(int accumulators) { return accumulators < 24 ? 5 : 10; }

// Whether vector `v` of a row's sums takes this pair of terms as one product. Half of them is all
// that a core can issue with narrow vectors. Two thirds would load both kinds of unit alike.
constexpr bool is_paired(int width, int v, std::int64_t pair) {
  const int of_eight = width == kCell ? (v == 0 ? 0b01101101 : 0b11010110) : 0b01010101 << v;
  return (of_eight >> pair % 8 & 1) != 0;
}

// Half of the pairs of each vector have their second term negated, in both operands. No product
// changes, but inputs of one sign no longer add up in the corrections.
constexpr bool is_negated(int width, std::int64_t term) {
  const int of_sixteen = width == kCell ? 0b1011110000011100 : 0b1100110011001100;
  return term % 2 == 1 && (of_sixteen >> term / 2 % 16 & 1) != 0;
}

// One slab of weights over one pass starts with this, and goes on as [term][16].
struct PanelHead {
  float scales[kCell];
  float corrections[kCell];  // Times the scales.
  float failures[kCell];     // The first counts the columns that fail the screen.
};
inline constexpr int kHeadFloats = sizeof(PanelHead) / sizeof(float);

// Rows of input over one pass: [chunk][cell of terms][row of the chunk][16]. The other arrays have
// an entry for each row, and a cell to spare.
struct PackedRows {
  float* values = nullptr;
  const std::int64_t* starts = nullptr;  // In `values`.
  float* scales = nullptr;
  float* failures = nullptr;            // 1 for a row that fails the screen, and otherwise 0.
  std::array<float*, 2> corrections{};  // For each vector of sums.
};

// Terms that follow each other in the input.
struct TermRun {
  std::int64_t input = 0;
  std::int64_t first = 0;
  std::int64_t count = 0;
};

// Packs `count` rows, from row `first` on. The terms that no run has are zeros.
struct RowPacking {
  const float* input = nullptr;
  const Row* rows = nullptr;
  std::int64_t first = 0;
  std::int64_t count = 0;
  const TermRun* runs = nullptr;
  std::int64_t run_count = 0;
  std::int64_t terms = 0;
  const float* factors = nullptr;  // For each term.
};

// With each cell of terms, the first few chunks prefetch two lines that lie `second` apart.
struct Fetches {
  const float* first = nullptr;
  std::int64_t second = 0;
  std::int64_t per_cell = 0;
  std::int64_t per_chunk = 0;
  std::int64_t chunks = 0;
};

// As a Product, for two vectors of output channels and one pass.
struct PairedProduct {
  PackedRows input{};
  const std::int64_t* outs = nullptr;  // Where each row starts in `out`.
  RowSplit split{};
  const std::uint8_t* pairs = nullptr;  // For each chunk, whether it may. Null if none may.
  std::int64_t terms = 0;
  std::array<const float*, 2> heads{};  // At each vector's first lane.
  std::array<const float*, 2> biases{};
  float* out = nullptr;
  std::int64_t to_second = 0;  // In `out`. Where a vector is a cell, 0 leaves the second out.
  const float* addend = nullptr;
  Clamp clamp{};
  Fetches fetches{};
  bool is_distant = false;
};

struct OwnKernels {
  void (*pack_rows)(const PackedRows&, const RowPacking&);
  // Turns the weights behind the head into a panel. They are those of slab number `slab`.
  void (*finish_panel)(float* head, std::int64_t terms, const float* factors, std::int64_t slab);
  void (*multiply)(const PairedProduct&);
};

}  // namespace tailfuse::cpu::paired
