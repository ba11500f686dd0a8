// The micro-kernels that only Winograd's algorithm uses.
#pragma once

#include "cpu/kernels/kernels.h"

namespace tailfuse::cpu::winograd {

// Up to 16 input channels, which lie in one cell for each row.
struct CellRun {
  std::int64_t input = 0;
  std::int64_t weights = 0;
  std::int64_t depth = kCell;
};

struct CellPoint {
  std::int64_t input = 0;
  std::int64_t weights = 0;
};

// For each point, a Product without a bias whose rows are neighbouring cells.
struct CellProduct {
  const float* input = nullptr;
  const float* weights = nullptr;
  float* out = nullptr;
  const CellPoint* points = nullptr;  // With one more, whose weights are prefetched.
  std::int64_t point_count = 1;
  std::int64_t out_per_point = 0;
  const CellRun* runs = nullptr;
  std::int64_t run_count = 1;  // At least 1.
  RowSplit split{};

  int slabs = 1;
  std::int64_t weights_per_slab = 0;
  std::int64_t out_per_slab = 0;
  bool accumulates = false;
};

// One axis of Winograd's algorithm. The steps lead from one point, input or output to the next.
struct Transform {
  int points = 0;
  int outputs = 0;
  bool has_last_point = true;
  std::int64_t in_step = 0;
  std::int64_t out_step = 0;
};

// Where a patch's outputs go in a tile. Each axis has a bit in `skipped` for each of its outputs.
struct Patch {
  std::int64_t start = 0;
  std::uint64_t skipped = 0;
};

// The last output transform, of one cell for each patch. It adds the bias.
struct Scatter {
  float* tile = nullptr;
  std::int64_t start = 0;
  const float* in = nullptr;
  const float* bias = nullptr;
  const Patch* patches = nullptr;
  std::int64_t count = 0;
  std::uint64_t other_bits = 0;  // Of the place along the other axes.
  int bit = 0;                   // Of output 0.
  int bit_step = 1;
};

struct OwnKernels {
  void (*multiply_cells)(const CellProduct&);
  int (*most_cell_rows)(int slabs);
  void (*transform_input)(const Plane&, const Transform&);
  void (*transform_output)(float* out, const float* in, std::int64_t floats, const Transform&);
  void (*scatter_output)(const Scatter&, const Transform&);
};

}  // namespace tailfuse::cpu::winograd
