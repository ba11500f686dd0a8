// The micro-kernels, as the executor sees them. Each instruction set fills in one table.
// All strides and offsets count floats. A cell is 16 floats.
#pragma once

#include <array>
#include <cstdint>

#include "ir/map_ops.h"

namespace tailfuse::cpu {

inline constexpr int kCell = 16;

// One level of a loop nest. The first stride is the result's, and the others are the operands'.
struct Loop {
  std::int64_t count = 1;
  std::array<std::int64_t, 4> stride{};
};

// The two innermost levels, which a kernel runs itself.
struct Plane {
  float* out = nullptr;
  std::array<const float*, 3> in{};
  Loop outer{};
  Loop inner{};
};

// Where one output position starts in the packed input and in the tile.
struct Row {
  std::int64_t input = 0;
  std::int64_t out = 0;
};

// Taps that follow each other both in the packed input and in the packed weights.
struct TapRun {
  std::int64_t input = 0;
  std::int64_t weights = 0;
  std::int64_t taps = 1;
};

// For each row and each block of 16 output channels:
//   out = (bias, or else out) + sum over runs and k < taps * depth of input[k] * weights[k][0..15]
struct Product {
  const float* input = nullptr;
  const float* weights = nullptr;
  const float* bias = nullptr;
  float* out = nullptr;
  const Row* rows = nullptr;
  std::int64_t row_count = 0;
  const TapRun* runs = nullptr;
  std::int64_t run_count = 0;
  std::int64_t depth = 0;
  int channels = kCell;  // In at most Kernels::panel_blocks blocks.
  std::int64_t weights_per_block = 0;
  std::int64_t out_per_block = 0;
  // Set for one depth block of a deep matrix product: the panel to prefetch for the next call.
  const float* next_weights = nullptr;
};

enum class Fold : std::uint8_t {
  sum,        // Accumulates in float64.
  short_sum,  // In float32, for small windows.
  max,
  min,
  sum_squares,  // Of x - centre.
  sum_exp,      // Of x - centre, or of x where the centre is infinite.
};

// Each output cell combines the cells of in[0] at `offsets`; in[1] is the centre.
struct CellFold {
  Fold fold = Fold::sum;
  const std::int64_t* offsets = nullptr;
  std::int64_t count = 0;
  double scale = 1;  // Of sums.
};

// Combines each `group` neighbouring lanes of a position, across its blocks, by sum, max or min.
struct LaneFold {
  Fold fold = Fold::sum;
  std::int64_t lanes = 0;
  std::int64_t group = 0;
  bool collapses = false;  // The one result fills a cell. Otherwise each lane gets its group's.
  std::int64_t in_per_block = 0;
  std::int64_t out_per_block = 0;
  double scale = 1;
};

#define TAILFUSE_ONE(...) +1  // NOLINT(bugprone-macro-parentheses)
inline constexpr int kMapOpCount = TAILFUSE_MAP_OPS(TAILFUSE_ONE);
#undef TAILFUSE_ONE

struct Kernels {
  const char* name;
  int vector_width;
  int panel_blocks;
  void (*multiply)(const Product&);
  std::array<void (*)(const Plane&), kMapOpCount> map;  // Over cells, in the op table's order.
  void (*fold_cells)(const Plane&, const CellFold&);
  void (*fold_lanes)(const Plane&, const LaneFold&);
  void (*copy)(const Plane&);  // Over floats. Fast where each side has stride 1 on some level.
  void (*copy_streaming)(const Plane&);  // The same, past the caches where that pays.
  // Runs only multiply-adds, for measuring the peak. Returns the FLOPs done.
  double (*saturate)(std::int64_t rounds);
};

}  // namespace tailfuse::cpu
