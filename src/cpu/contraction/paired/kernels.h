// The micro-kernels of paired products.
#pragma once

#include "cpu/kernels/kernels.h"

namespace tailfuse::cpu::paired {

inline constexpr int kMostTermsInPass = 384;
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

// Beside the RMS of its column, a value below this loses too many bits in a pair's sum.
inline constexpr float kTinyRatio = 1.0f / 32;

// One slab of weights over one pass starts with this, and goes on as [term][16].
struct PanelHead {
  float scales[kCell];
  float corrections[kCell];  // Times the scales.
  float failures[kCell];     // The first is 1 if a column fails the screen, and otherwise 0.
};
inline constexpr int kHeadFloats = sizeof(PanelHead) / sizeof(float);

// A slab of weights. One of the strides is 1, and if that is the terms', they are whole cells.
struct Columns {
  const float* first = nullptr;
  std::int64_t per_column = 0;
  std::int64_t per_term = 0;
};

// Times `scale`, the sum of these rows has the mean square of each term's weights, over that of
// all.
struct TermSquares {
  const float* rows = nullptr;
  std::int64_t count = 0;
  std::int64_t terms = 0;  // Whole cells.
  float scale = 0;
};

struct PanelPacking {
  Columns from{};
  std::int64_t terms = 0;
  const float* factors = nullptr;  // For each term, up to a whole cell.
  std::int64_t slab = 0;
  Columns next{};  // To prefetch, with the panel that they will make.
  const float* next_head = nullptr;
};

// Transformers have a few channels far larger than the rest. So a row that fails the screen may
// leave out its largest terms, which are then multiplied plainly.
inline constexpr int kMostOutliers = 2;

struct Outliers {
  std::array<float, kMostOutliers> values{};  // Scaled as the row is.
  // Where their weights lie in a panel. At 0 lie its scales, which unlike weights are finite.
  std::array<std::int32_t, kMostOutliers> places{};
};

// Rows of input over one pass: [chunk][cell of terms][row of the chunk][16]. The other arrays have
// an entry for each row, and a cell to spare.
struct PackedRows {
  float* values = nullptr;
  const std::int64_t* starts = nullptr;  // In `values`.
  float* scales = nullptr;
  float* failures = nullptr;            // 1 for a row that fails the screen, and otherwise 0.
  std::array<float*, 2> corrections{};  // For each vector of sums.
  Outliers* outliers = nullptr;         // Null if they stay in their rows.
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

// With each cell of terms, the first few chunks prefetch two stretches that lie `second` apart.
struct Fetches {
  const float* first = nullptr;
  std::int64_t second = 0;
  std::int64_t per_cell = 0;
  std::int64_t per_chunk = 0;
  std::int64_t chunks = 0;
  std::int64_t floats = per_cell;  // Of each stretch,
  std::int64_t per_line = kCell;   // which may skip some.
};

// As a Product, for two vectors of output channels and one pass.
struct PairedProduct {
  PackedRows input{};
  const std::int64_t* outs = nullptr;  // Where each row starts in `out`.
  RowSplit split{};
  const std::uint8_t* pairs = nullptr;         // For each chunk, whether it may. Null if none may.
  const std::uint8_t* has_outliers = nullptr;  // For each chunk.
  std::int64_t terms = 0;
  std::array<const float*, 2> heads{};  // At each vector's first lane.
  std::array<const float*, 2> biases{};
  float* out = nullptr;
  std::int64_t to_second = 0;  // In `out`. Where a vector is a cell, 0 leaves the second out.
  const float* addend = nullptr;
  Clamp clamp{};
  Fetches fetches{};
  bool keeps_weights = false;               // Those that it fetches, in L2.
  std::array<const float*, 2> next_sums{};  // A later call's `out` and `addend`, to prefetch.
};

// Inside a fast method, whose budget allows for errors as large as the operands' sizes suggest,
// operands need no screen. Their terms are whole cells. Those that are fainter than about 1e-18
// count as zeros.
//
// Each row has three notes, which lie `pitch` apart: its two corrections and its scale.
template <class Float>
struct CellRows {
  Float* values = nullptr;  // [cell of terms][row][16]
  std::int64_t per_cell = 0;
  Float* notes = nullptr;  // With room for a whole number of cells.
  std::int64_t pitch = 0;
};
inline constexpr int kNotes = 3;

struct RowSource {
  const float* values = nullptr;  // It may be where the rows go.
  std::int64_t per_row = 0;
  std::int64_t per_cell = 0;
  std::int64_t rows = 0;
  std::int64_t terms = 0;
};

inline constexpr int kMostSummedTerms = 256;

// Each row is a weighted sum of two that are contiguous.
struct RowSums {
  std::array<Term, 2> parts{};
  std::int64_t pitch = 0;
  std::int64_t rows = 0;
  std::int64_t terms = 0;
};

// A slab of columns has a cell of scales and one of corrections, and goes on as [term][16].
inline constexpr int kSlabHead = 2 * kCell;

// With each cell of terms, a chunk of rows prefetches up to so many stretches of memory, of this
// length. Single lines from many places would hold the products up.
constexpr int fetches_per_cell(int width) { return width == kCell ? 2 : 1; }
constexpr int floats_per_fetch(int width) { return (width == kCell ? 8 : 4) * kCell; }

// Where those stretches start, which the chunks of each point take in turn.
struct FetchOffsets {
  const std::int64_t* next = nullptr;
  const std::int64_t* end = nullptr;
  bool hurries = false;  // Whether a cell takes more than one.
};

inline constexpr std::array<CellPoint, 2> kOnePoint{};

// For each point, out[row][column] (+)= the product of rows and two vectors of columns. Rows of
// `out` are cells.
struct CellPairs {
  CellRows<const float> rows{};
  RowSplit split{};
  std::int64_t per_chunk = 0;  // For the values and notes. With 0, all rows lie together.
  std::int64_t terms = 0;
  const float* slab = nullptr;
  float* out = nullptr;
  // Where a vector is a cell, these lead to the second slab. 0 leaves it out.
  std::int64_t to_second_slab = 0;
  std::int64_t to_second_out = 0;
  bool accumulates = false;
  // What the offsets count from. It moves with the weights of the next point.
  const float* ahead = nullptr;
  FetchOffsets fetches{};
  const CellPoint* points = kOnePoint.data();  // With one more.
  std::int64_t point_count = 1;
  std::int64_t out_per_point = 0;
};

struct OwnKernels {
  void (*pack_rows)(const PackedRows&, const RowPacking&);
  // For each term of a slab, sums its shares of the columns' squares. Returns the columns that
  // count.
  int (*share_squares)(float* shares, const float* slab, std::int64_t terms);
  void (*choose_factors)(float* of_input, float* of_weights, const TermSquares&);
  void (*pack_panel)(float* head, const PanelPacking&);
  void (*multiply)(const PairedProduct&);

  void (*equalise_rows)(const CellRows<float>&, const RowSource&);
  void (*equalise_sums)(const CellRows<float>&, const RowSums&);
  // Makes slab number `number` from [term][16], which may lie behind its head already.
  void (*equalise_columns)(float* slab, const float* values, std::int64_t terms,
                           std::int64_t number);
  void (*multiply_cells)(const CellPairs&);
};

}  // namespace tailfuse::cpu::paired
