// The micro-kernels that only gradients use. All their operands have the channels innermost.
#pragma once

#include "cpu/kernels/kernels.h"

namespace tailfuse::cpu::gradient {

// Winograd's algorithm, transposed: along one axis, a patch has so many outputs and 3 to 5 taps.
inline constexpr int kPatchOutputs = 4;
constexpr int points_for(int taps) { return kPatchOutputs + taps - 1; }
inline constexpr int kLanewiseRows = 9;  // That a kernel takes at once: all taps of a 3x3 layer.

// Two stretches of memory to prefetch in turn, by so many floats for each term of a sum.
struct Fetch {
  const float* at = nullptr;
  std::int64_t left = 0;
  const float* then = nullptr;
  std::int64_t then_left = 0;
  std::int64_t step = 0;
};

// For each row and each channel c, in whole cells:
//   out[row.out + c] (+)= sum over k < count of x[terms[k] + row.input] * g[k * pitch + c]
struct PositionSum {
  const float* x = nullptr;
  const float* g = nullptr;
  float* out = nullptr;
  const Row* rows = nullptr;
  std::int64_t row_count = 0;
  const std::int64_t* terms = nullptr;
  std::int64_t count = 0;
  std::int64_t pitch = 0;
  std::int64_t channels = 0;
  bool accumulates = false;
  Fetch* fetch = nullptr;
};

// From a patch's inputs to its points, from its outputs to those, and from those to its taps.
enum class Change : std::uint8_t { of_inputs, of_outputs, to_taps };

// For a row of patches. The steps lead along a patch's rows, its columns, and to the next patch.
struct PatchRow {
  Change change = Change::of_inputs;
  int taps = 3;
  bool has_rows = false;  // Otherwise a patch has one. Only those of 3 taps may.
  const float* in = nullptr;
  float* out = nullptr;
  std::array<std::int64_t, 3> in_steps{};
  std::array<std::int64_t, 3> out_steps{};
  std::int64_t patches = 0;
  std::int64_t channels = 0;
};

// One window of a pool, without its padding. `x` and `out` lie alike.
struct PoolWindow {
  const float* x = nullptr;
  const float* g = nullptr;
  float* out = nullptr;
  const std::int64_t* taps = nullptr;
  std::int64_t tap_count = 0;
  std::int64_t channels = 0;
};

struct OwnKernels {
  void (*sum_positions)(const PositionSum&);
  void (*sum_lanes)(const PositionSum&);  // Each channel has its own x, that much further on.
  // Returns the sum of the squares at one place of each patch.
  float (*change_patches)(const PatchRow&);
  float (*sum_squares)(const float*, std::int64_t rows, std::int64_t pitch, std::int64_t channels);
  void (*add_at_maxima)(const PoolWindow&);
};

}  // namespace tailfuse::cpu::gradient
