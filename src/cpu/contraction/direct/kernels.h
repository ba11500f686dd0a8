// The micro-kernels of the direct methods whose lanes hold more than plain output channels.
#pragma once

#include "cpu/kernels/kernels.h"

namespace tailfuse::cpu::direct {

inline constexpr int kSlideOutputs = 8;
inline constexpr int kMostSlideStride = 2;
inline constexpr int kMostHalves = 5;

// All taps along the line, at one place along the other axes and one input channel of a group.
struct SlideRun {
  std::int64_t input = 0;
  std::int64_t weights = 0;
  int channel = 0;
};

// One line of outputs, for some vectors that lie side by side in the input. Output i takes tap k
// from input first + i * stride + k, unless that lies outside [0, inputs).
struct Slide {
  const float* input = nullptr;
  const float* weights = nullptr;
  const float* bias = nullptr;
  float* out = nullptr;
  const SlideRun* runs = nullptr;
  std::int64_t run_count = 0;
  std::int64_t vectors = 1;
  std::int64_t outputs = 0;
  std::int64_t first = 0;
  std::int64_t inputs = 0;
  std::int64_t taps = 1;
  std::int64_t stride = 1;
  std::int64_t in_step = 0;
  std::int64_t weight_step = 0;
  std::int64_t out_step = 0;
  std::int64_t weights_per_slab = 0;
  std::int64_t out_per_slab = 0;
  int group = 1;  // With 2 or 4 lanes to a group, there are 3 taps.
  Clamp clamp{};
};

struct PlaneTerm {
  std::int32_t input = 0;
  std::int32_t weights = 0;
};

// How many of these channels the planar micro-kernel takes at once. With more, each load of the
// input serves more sums.
constexpr int plane_channels(std::int64_t left, int accumulators) {
  if (left >= 8 && accumulators >= 24) return 8;
  return left < 4 ? static_cast<int>(left) : 4;
}

// For each vector of positions, and each of some neighbouring channels:
//   out = clamp(bias + sum over terms of the input's vector times the channel's weight)
struct PlaneProduct {
  const float* input = nullptr;
  const float* weights = nullptr;
  const float* bias = nullptr;
  float* out = nullptr;
  const Row* vectors = nullptr;
  std::int64_t vector_count = 0;
  const PlaneTerm* terms = nullptr;
  std::int64_t term_count = 0;
  int channels = 1;
  std::int64_t out_per_channel = 0;
  Clamp clamp{};
};

// A few rows of input, times weights that are read once, where they lie.
struct UnpackedProduct {
  const float* input = nullptr;
  const Row* rows = nullptr;
  std::int64_t row_count = 0;
  std::int64_t depth = 0;
  const void* weights = nullptr;
  std::int64_t pitch = 0;  // Of their rows in memory.
  std::int64_t channels = 0;
  float* out = nullptr;  // It is added to.
  std::int64_t out_per_slab = 0;
  bool spares_caches = false;  // The weights pass through L1 alone.
};

// For weights of one type.
struct UnpackedKernels {
  void (*by_terms)(const UnpackedProduct&);     // They are [term][channel].
  void (*by_channels)(const UnpackedProduct&);  // They are [channel][term], in whole cells.
};

struct OwnKernels {
  void (*slide_channels)(const Slide&);   // Each lane has a channel, with its own weights and bias.
  void (*slide_positions)(const Slide&);  // All lanes share them.
  void (*multiply_planes)(const PlaneProduct&);
  // Only where a vector is a cell: a Product whose channels take one, two, three or five half
  // cells, or are two groups of eight, whose inputs follow each other.
  void (*multiply_halves)(const Product&, bool is_grouped);
  UnpackedKernels unpacked;
  UnpackedKernels unpacked_bfloat16;
  UnpackedKernels unpacked_float16;
};

}  // namespace tailfuse::cpu::direct
