// The micro-kernels that only Winograd's algorithm uses.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/winograd_matrices.h"

namespace tailfuse::cpu::winograd {

// Up to 16 input channels, which lie in one cell for each row.
struct CellRun {
  std::int64_t input = 0;
  std::int64_t weights = 0;
  std::int64_t depth = kCell;
};

// With few terms, a turn of so many rows and slabs stays in L1 with its weights.
inline constexpr int kShortTurn = 6;
inline constexpr int kShortTurnSlabs = 2;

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
  Stretches* stretches = nullptr;
};

// One axis of Winograd's algorithm. The steps lead from one point, input or output to the next.
struct Transform {
  int points = 0;
  int outputs = 0;
  bool has_last_point = true;
  std::int64_t in_step = 0;
  std::int64_t out_step = 0;
  int bit = 0;       // In Patch::skipped, of output 0,
  int bit_step = 1;  // and from there to the next.
};

// The last input transform. For each of `lines`, it makes neighbouring cells from those at
// `starts`.
struct PatchRows {
  float* out = nullptr;
  const float* in = nullptr;
  const std::int64_t* starts = nullptr;
  std::int64_t count = 0;
  Loop lines{};
};

// One axis of the weights' transform, for a run of cells at each tap.
struct TapTransform {
  std::array<const float*, kMostPoints> in{};
  float* out = nullptr;
  std::int64_t out_step = 0;
  std::int64_t cells = 0;
  int points = 0;
  int taps = 0;
  int slots = 0;  // So many points are wanted.
};

// Where a patch's outputs go in a tile. Each axis has a bit in `skipped` for each of its outputs.
struct Patch {
  std::int64_t start = 0;
  std::uint64_t skipped = 0;
};

// One of a patch's outputs along the axes that are transformed back already.
struct Line {
  std::int64_t in = 0;
  std::int64_t start = 0;
  std::uint64_t bits = 0;
};

inline constexpr int kMostPooled = 4;

// Whether the registers hold the values between two transforms of so many points each.
constexpr bool has_squares(int vector_width, std::int64_t points) {
  return vector_width == kCell && points <= 6;
}

// The last output transform, from [line][slab][patch][16]. It adds the bias, and clamps.
struct Scatter {
  float* tile = nullptr;
  std::int64_t start = 0;
  const float* in = nullptr;
  const float* bias = nullptr;
  Clamp clamp{};
  const Patch* patches = nullptr;
  std::int64_t count = 0;
  std::int64_t slabs = 0;
  std::int64_t per_slab = 0;  // In the tile.
  const Line* lines = nullptr;
  std::int64_t line_count = 0;
  // A max-pool's window has so many lines, which follow each other, and so many outputs of each.
  std::int64_t pooled_lines = 1;
  int pooled_outputs = 1;
};

struct OwnKernels {
  void (*multiply_cells)(const CellProduct&);
  int (*most_cell_rows)(int slabs);
  void (*transform_taps)(const TapTransform&);
  void (*transform_input)(const Plane&, const Transform&);
  void (*transform_rows)(const PatchRows&, const Transform&);
  // In place, where each point has `in_step` floats.
  void (*transform_output)(float* points, const Transform&);
  void (*scatter_output)(const Scatter&, const Transform&);
  // The same for the last two transforms at once, which have the same sizes and windows. Only where
  // `has_squares`.
  void (*scatter_squares)(const Scatter&, const Transform& outer, const Transform& inner);
};

}  // namespace tailfuse::cpu::winograd
