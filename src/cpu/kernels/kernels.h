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

struct Clamp {
  bool applies = false;
  float low = 0;
  float high = 0;
};

// Weights to fetch while the products run: `lines` of each of `blocks`, a block's floats apart.
// A kernel moves it on by what it has fetched.
struct Upcoming {
  const float* block = nullptr;
  std::int64_t blocks = 0;
  std::int64_t lines = 0;
  std::int64_t line = 0;
};

// For each row and each block of 16 output channels, with a bias and an addend if there are any:
//   out = clamp(bias + addend + sum over runs and k < taps * depth of input[k] * weights[k][0..15])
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
  const float* addend = nullptr;  // It lies as `out` does, and may be that.
  Clamp clamp{};
  Upcoming* upcoming = nullptr;
  bool is_distant = false;     // Whether `out` and `addend` have likely left the near caches.
  bool fetches_input = false;  // Whether each chunk of rows prefetches the input of the next.
  // Unless 0, all runs have as many taps, and the rows come in lines of so many, one tap apart.
  std::int64_t line = 0;
};

// Up to 16 input channels, which lie in one cell for each row.
struct CellRun {
  std::int64_t input = 0;
  std::int64_t weights = 0;
  std::int64_t depth = kCell;
};

inline constexpr int kMostCellRows = 12;

// Rows in chunks that fit the registers. The first `longer` have `rows`, and the rest one less.
struct RowSplit {
  std::int64_t chunks = 1;
  std::int64_t rows = 1;
  std::int64_t longer = 1;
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

  int blocks = 1;
  std::int64_t weights_per_block = 0;
  std::int64_t out_per_block = 0;
  bool accumulates = false;
};

// For as many rows r of the weights as the accumulators hold of a whole panel:
//   out[r][lane] = (out[r][lane], if it accumulates) + sum over k of weights[r][k] * panel[k][lane]
// The depth and the panel's rows are whole cells. The cells of an `out` lie 16 cells apart.
struct StreamedProduct {
  std::array<const float*, kMostCellRows> weights{};
  std::array<float*, kMostCellRows> out{};
  const float* panel = nullptr;
  std::int64_t out_offset = 0;
  std::int64_t depth = 0;
  int lanes = kCell;  // In at most Kernels::panel_blocks cells.
  bool accumulates = false;
  // It prefetches as many other rows, so many floats of each for every 16 terms.
  const float* ahead = nullptr;
  std::int64_t ahead_pitch = 0;
  std::int64_t ahead_per_cell = kCell;
  std::array<const float*, 3> pieces{};  // And `depth` floats from each of these.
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

inline constexpr int kMostTerms = 8;

struct Term {
  const float* data;
  float factor;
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

// Combines each `group` neighbouring lanes of a position, across its blocks. Only Fold::sum may
// have several groups or a scale.
struct LaneFold {
  Fold fold = Fold::sum;
  std::int64_t lanes = 0;
  std::int64_t group = 0;
  bool collapses = false;  // The one result fills a cell. Otherwise each lane gets its group's.
  std::int64_t in_per_block = 0;
  std::int64_t out_per_block = 0;
  double scale = 1;
};

// Between rows that are contiguous in memory and the lanes of a tile. A plane counts the rows.
struct RowMove {
  std::int64_t lanes = 0;
  std::int64_t per_block = 0;  // In the tile.
  bool storing = false;
};

#define TAILFUSE_ONE(...) +1  // NOLINT(bugprone-macro-parentheses)
inline constexpr int kMapOpCount = TAILFUSE_MAP_OPS(TAILFUSE_ONE);
#undef TAILFUSE_ONE

struct Kernels {
  const char* name;
  int vector_width;
  int panel_blocks;
  int accumulators;
  void (*multiply)(const Product&);
  // A Product of any width, where term k of a lane is input[k * pitch + the lane's channel].
  void (*multiply_lanes)(const Product&, std::int64_t pitch);
  // A Product with a bias and up to four channels, whose weights are [channel][k], a block's floats
  // apart. It may read up to a cell past the end of a run.
  void (*multiply_narrow)(const Product&);
  std::array<void (*)(const Plane&), kMapOpCount> map;  // Over cells, in the op table's order.
  void (*move_rows)(const Plane&, const RowMove&);
  void (*fold_cells)(const Plane&, const CellFold&);
  void (*fold_lanes)(const Plane&, const LaneFold&);
  void (*copy)(const Plane&);  // Over floats. Fast where each side has stride 1 on some level.
  void (*copy_streaming)(const Plane&);  // The same, past the caches where that pays.
  void (*multiply_cells)(const CellProduct&);
  int (*most_cell_rows)(int blocks);
  void (*multiply_streamed)(const StreamedProduct&);
  void (*dot_streamed)(const StreamedProduct&);  // The same, with a panel of [lane][k].
  void (*transform_input)(const Plane&, const Transform&);
  void (*transform_output)(float* out, const float* in, std::int64_t floats, const Transform&);
  void (*scatter_output)(const Scatter&, const Transform&);
  // Adds to each energy the fourth powers in one cell. `count` is a multiple of 16.
  void (*add_energies)(float* energies, const float* cells, std::int64_t count);
  // Adds to each lane of `gains` its (sum of x^4) + (sum of x)^4 / count.
  void (*add_gains)(float* gains, const float* cells, std::int64_t count);
  // Lowers range[0] and raises range[1] to take in the bits of a plane's floats, less their signs.
  void (*widen_bit_range)(std::int32_t* range, const Plane&);
  float (*energy)(const float* floats, std::int64_t count);
  void (*raise_peaks)(float* peaks, const float* cells, std::int64_t count);  // To |x| at least.
  // Takes a plane's magnitudes into the least of each channel, at `out`, and the largest, `to_most`
  // further on. The result's stride is 1 along the channels, and otherwise 0.
  void (*widen_sizes)(const Plane&, std::int64_t to_most);
  void (*combine)(float* out, const Term* terms, int count, std::int64_t cells);
  // Runs only multiply-adds, for measuring the peak. Returns the FLOPs done.
  double (*saturate)(std::int64_t rounds);
};

}  // namespace tailfuse::cpu
