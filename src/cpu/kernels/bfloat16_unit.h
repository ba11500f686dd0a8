// The micro-kernels that multiply bfloat16 numbers. Two neighbouring terms of a sum make a couple,
// which has the first in its low half. It takes the room of a float, and is moved as one.
#pragma once

#include "cpu/kernels/kernels.h"

namespace tailfuse::cpu {

namespace bfloat16 {

inline constexpr int kPanelRows = 4 * kCell;
inline constexpr int kLineTerms = 2 * kCell;

// For a chunk of rows r of the weights, and up to kPanelRows lanes:
//   out[r][lane] = sum over k of weights[r][k] * panel[k][lane]
// The depth is whole lines. The panel has couples, with `lanes` of them for each two terms.
struct RowProduct {
  const Bfloat16* weights = nullptr;
  std::int64_t pitch = 0;
  const float* panel = nullptr;
  std::int64_t lanes = 0;  // Whole cells.
  std::int64_t depth = 0;
  float* out = nullptr;  // Its rows lie kPanelRows apart.
  // It prefetches as many other rows, so many bytes of each for every line of the depth.
  const void* ahead = nullptr;
  std::int64_t ahead_pitch = 0;  // In bytes.
  std::int64_t ahead_per_line = 0;
};

// Rows of floats, and the room for their couples.
struct Rounding {
  float* out = nullptr;
  std::int64_t out_pitch = 0;
  const float* in = nullptr;
  std::int64_t in_pitch = 0;
  std::int64_t rows = 1;
  std::int64_t count = 0;  // Of each row. After an odd one comes a 0.
};

}  // namespace bfloat16

// A kind of instruction, with the micro-kernels that use it.
struct Bfloat16Unit {
  const char* name;
  bool (*is_granted)();
  bool groups_terms = false;         // It does not add those of a run one after another.
  void (*multiply)(const Product&);  // Its terms are couples, and it takes up to four slabs.
  void (*multiply_rows)(const bfloat16::RowProduct&);
  int chunk;                                      // The rows of weights that this takes.
  void (*round_rows)(const bfloat16::Rounding&);  // It may write a cell past the end of each.
  // Makes a cell of couples from each two of `count` cells. Both may work in place.
  void (*couple_cells)(float* out, const float* in, std::int64_t count);
};

}  // namespace tailfuse::cpu
