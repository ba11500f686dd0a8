// The micro-kernels that only streamed weights use.
#pragma once

#include "cpu/kernels/kernels.h"

namespace tailfuse::cpu::streamed {

// For as many rows r of the weights as the accumulators hold of a whole panel:
//   out[r][lane] = (out[r][lane], if it accumulates) + sum over k of weights[r][k] * panel[k][lane]
// The depth and the panel's rows are whole cells. The cells of an `out` lie 16 cells apart.
struct StreamedProduct {
  std::array<const float*, kMostCellRows> weights{};
  std::array<float*, kMostCellRows> out{};
  const float* panel = nullptr;
  std::int64_t out_offset = 0;
  std::int64_t depth = 0;
  int lanes = kCell;  // In at most Kernels::panel_slabs cells.
  bool accumulates = false;
  // It prefetches as many other rows, so many floats of each for every 16 terms.
  const float* ahead = nullptr;
  std::int64_t ahead_pitch = 0;
  std::int64_t ahead_per_cell = kCell;
  std::array<const float*, 3> pieces{};  // And `depth` floats from each of these.
};

inline constexpr int kMostTerms = 8;  // Of a sum of parts.

// One of the places that a square of 16 by 16 sums goes to.
struct SquarePart {
  float* out = nullptr;  // [row][column]
  float sign = 1;
  bool accumulates = false;
  const float* bias = nullptr;  // For each column, or null.
};

struct SquareSums {
  const float* sums = nullptr;  // [column][row]
  std::int64_t rows = kCell;    // Later ones count as zeros.
  float* peaks = nullptr;       // If there are any, each is raised to its sum's size.
  const SquarePart* parts = nullptr;
  std::int64_t part_count = 0;
};

struct OwnKernels {
  void (*multiply)(const StreamedProduct&);
  void (*dot)(const StreamedProduct&);  // The same, with a panel of [lane][k].
  void (*combine)(float* out, const Term* terms, int count, std::int64_t cells);
  void (*add_square)(const SquareSums&);
};

}  // namespace tailfuse::cpu::streamed
