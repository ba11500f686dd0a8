// The micro-kernels, as their callers see them. Each instruction set fills in one table, and
// an algorithm may have one more.
// All strides and offsets count elements, which are floats unless a pointer says otherwise. A cell
// is 16 floats.
#pragma once

#include <array>
#include <cstdint>
#include <tuple>

#include "ir/map_ops.h"
#include "tailfuse/floats.h"

namespace tailfuse::cpu {

inline constexpr int kCell = 16;
inline constexpr int kMostCellRows = 12;  // That any micro-kernel takes at once.

// One level of a loop nest. The first stride is the result's, and the others are the operands'.
struct Loop {
  std::int64_t count = 1;
  std::array<std::int64_t, 4> stride{};
};

// The two innermost levels, which a kernel runs itself.
template <class Out, class In>
struct PlaneOf {
  Out* out = nullptr;
  std::array<const In*, 3> in{};
  Loop outer{};
  Loop inner{};
  bool streams = false;  // A map goes past the caches. Its results fill whole lines.
  // With each cell, a map or a long reduction prefetches from here, and moves on by so many floats.
  const float* ahead = nullptr;
  std::int64_t ahead_per_cell = 0;
};
using Plane = PlaneOf<float, float>;

// The floats from `at` to the next start of a cache line.
[[gnu::always_inline]] inline std::int64_t floats_to_line(const float* at) {
  return static_cast<std::int64_t>(-reinterpret_cast<std::uintptr_t>(at) / sizeof(float) % kCell);
}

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

// Rows in chunks that fit the registers. The first `longer` have `rows`, and the rest one less.
struct RowSplit {
  std::int64_t chunks = 1;
  std::int64_t rows = 1;
  std::int64_t longer = 1;
};

// Where one of a fast method's products has its operands.
struct CellPoint {
  std::int64_t input = 0;
  std::int64_t weights = 0;
};

struct Clamp {
  bool applies = false;
  float low = 0;
  float high = 0;
  bool is_hardswish = false;  // That is a value times a clamp of it, and has bounds of its own.
};

// Weights to fetch while the products run: `lines` of each of `slabs`, a slab's floats apart.
// A kernel moves it on by what it has fetched.
struct Upcoming {
  const float* slab = nullptr;
  std::int64_t slabs = 0;
  std::int64_t lines = 0;
  std::int64_t line = 0;
};

// Memory to fetch while the products run, in stretches of a few lines. A core drops most of a long
// burst of prefetches, so each chunk of rows takes only `each`. A kernel moves `next` on.
struct Stretches {
  static constexpr int kLines = 4;

  const float* const* next = nullptr;
  const float* const* end = nullptr;
  int each = 1;
};

// For each row and each slab of 16 output channels, with a bias and an addend if there are any:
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
  int channels = kCell;  // In at most Kernels::panel_slabs slabs.
  std::int64_t weights_per_slab = 0;
  std::int64_t out_per_slab = 0;
  const float* addend = nullptr;  // It lies as `out` does, and may be that.
  Clamp clamp{};
  Upcoming* upcoming = nullptr;
  bool is_distant = false;     // Whether `out` and `addend` have likely left the near caches.
  bool fetches_input = false;  // Whether each chunk of rows prefetches the input of the next.
  // Unless 0, all runs have as many taps, and the rows come in lines of so many, one tap apart.
  std::int64_t line = 0;
};

struct Term {
  const float* data;
  float factor;
};

enum class Reduction : std::uint8_t {
  sum,        // Accumulates in float64.
  short_sum,  // In float32, for small windows.
  max,
  min,
  sum_squares,  // Of x - centre.
  sum_exp,      // Of x - centre, or of x where the centre is infinite.
};

// Each output cell combines the cells of in[0] at `offsets`; in[1] is the centre.
struct CellReduction {
  Reduction reduction = Reduction::sum;
  const std::int64_t* offsets = nullptr;
  std::int64_t count = 0;
  double scale = 1;  // Of sums.
};

// Combines each `group` neighbouring lanes of a position, across its slabs. Only Reduction::sum may
// have several groups. in[1] is the centre, which fills a cell.
struct LaneReduction {
  Reduction reduction = Reduction::sum;
  std::int64_t lanes = 0;
  std::int64_t group = 0;
  bool collapses = false;  // The one result fills a cell. Otherwise each lane gets its group's.
  std::int64_t in_per_slab = 0;
  std::int64_t out_per_slab = 0;
  double scale = 1;
};

// Between rows that are contiguous in memory and the lanes of a tile. A plane counts the rows.
struct RowMove {
  std::int64_t lanes = 0;
  std::int64_t per_slab = 0;  // In the tile.
  bool storing = false;
  bool streams = false;  // Stores may go past the caches.
};

// The kernels that move elements of one type to those of another, of which at least one is float.
template <class To, class From>
struct Moves {
  void (*copy)(const PlaneOf<To, From>&);  // Fast where each side has stride 1 on some level.
  void (*copy_streaming)(const PlaneOf<To, From>&);  // The same, past the caches where that pays.
  void (*copy_row)(To*, const From*, std::int64_t count);
  void (*move_rows)(const PlaneOf<To, From>&, const RowMove&);
};

struct Bfloat16Unit;

#define TAILFUSE_ONE(...) +1  // NOLINT(bugprone-macro-parentheses)
inline constexpr int kMapOpCount = TAILFUSE_MAP_OPS(TAILFUSE_ONE);
#undef TAILFUSE_ONE

// The last is the widest in instructions that any CPU has. Only the tests build it.
enum class Isa : std::uint8_t { baseline, neon, avx2, avx512, portable16 };
template <Isa>
struct On {};

// Each kernels.cpp is compiled once for each instruction set, and defines this for its own table.
template <class Table, Isa kIsa>
const Table& table_for(On<kIsa>);
template <class Table>
[[gnu::weak]] const Table& table_for(On<Isa::portable16>);

struct Kernels {
  template <class To, class From>
  const Moves<To, From>& moves() const {
    return std::get<Moves<To, From>>(all_moves);
  }

  Isa isa;
  const char* name;
  int vector_width;
  int panel_slabs;
  int accumulators;
  void (*multiply)(const Product&);
  // A Product of any width, where term k of a lane is input[k * pitch + the lane's channel].
  void (*multiply_lanes)(const Product&, std::int64_t pitch);
  // A Product with a bias and up to four channels, whose weights are [channel][k], a slab's floats
  // apart. It may read up to a cell past the end of a run.
  void (*multiply_narrow)(const Product&);
  std::array<void (*)(const Plane&), kMapOpCount> map;  // Over cells, in the op table's order.
  std::tuple<Moves<float, float>, Moves<float, Bfloat16>, Moves<Bfloat16, float>,
             Moves<float, Float16>, Moves<Float16, float>>
      all_moves;
  void (*copy)(const Plane&);  // That of floats.
  void (*reduce_cells)(const Plane&, const CellReduction&);
  void (*reduce_lanes)(const Plane&, const LaneReduction&);
  // Adds to each energy the fourth powers in some lanes of one cell. `count` is a multiple of 16.
  void (*add_energies)(float* energies, const float* cells, std::int64_t count,
                       std::int64_t first_lane, std::int64_t end_lane);
  // Adds each lane's sum of x^4 to `powers`, and its sum of x to `sums`.
  void (*add_gains)(float* powers, float* sums, const float* cells, std::int64_t count);
  // Lowers range[0] and raises range[1] to take in the bits of a plane's floats, less their signs.
  void (*widen_bit_range)(std::int32_t* range, const Plane&);
  float (*energy)(const float* floats, std::int64_t count);
  // Takes a plane's magnitudes into the least of each channel, at `out`, and the largest, `to_most`
  // further on. The result's stride is 1 along the channels, and otherwise 0.
  void (*widen_sizes)(const Plane&, std::int64_t to_most);
  // Runs only multiply-adds, for measuring the peak. Returns the FLOPs done.
  double (*saturate)(std::int64_t rounds);
};

}  // namespace tailfuse::cpu
