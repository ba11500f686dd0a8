// The micro-kernel under convolutions with very few output channels. The lanes hold terms of one
// sum, and are added up at the end.
#pragma once

#include "cpu/kernels/multiply.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

// Rows past `count` repeat the last, and are not stored.
template <int kRows, int kChannels>
TAILFUSE_INLINE void multiply_narrow_rows(const Product& product, const Row* rows, Index count) {
  constexpr int kSums = kRows * kChannels;
  Vec sums[kSums];
  Index starts[kRows];
  TAILFUSE_UNROLL
  for (int r = 0; r < kRows; ++r) starts[r] = rows[r < count ? r : count - 1].input;
  TAILFUSE_UNROLL
  for (Vec& sum : sums) sum = 0.0f;
  Mask lanes;
  for (int lane = 0; lane < kWidth; ++lane) lanes[lane] = lane;

  for (const TapRun* run = product.runs; run != product.runs + product.run_count; ++run) {
    const float* weights = product.weights + run->weights / kCell;
    const float* input = product.input + run->input;
    const auto step = [&](auto load) __attribute__((always_inline)) {
      asm("" : "+r"(input));  // Or the compiler keeps a pointer for each row, and spills them.
      Vec w[kChannels];
      TAILFUSE_UNROLL
      for (int c = 0; c < kChannels; ++c) w[c] = load(weights + c * product.weights_per_slab);
      TAILFUSE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec x = load(input + starts[r]);
        TAILFUSE_UNROLL
        for (int c = 0; c < kChannels; ++c) accumulate<true>(sums[r * kChannels + c], x, w[c]);
      }
    };
    Index left = run->taps * product.depth;
    for (; left >= kWidth; left -= kWidth, input += kWidth, weights += kWidth)
      step([](const float* from) __attribute__((always_inline)) { return Vec::load(from); });
    if (left == 0) continue;
    const Mask inside = lanes < static_cast<std::int32_t>(left);
    step([&](const float* from)
             __attribute__((always_inline)) { return select(inside, Vec::load(from), 0.0f); });
  }

  float totals[kSums + kWidth];
  const auto sum_at = [&](int i) __attribute__((always_inline)) {
    return i < kSums ? sums[i] : Vec(0.0f);
  };
  unrolled<(kSums + kWidth - 1) / kWidth>([&](auto i) __attribute__((always_inline)) {
    lane_totals<kWidth>(sum_at, i * kWidth).store(totals + i * kWidth);
  });
  for (Index r = 0; r < kRows && r < count; ++r) {
    float* out = product.out + rows[r].out;
    TAILFUSE_UNROLL
    for (int lane = 0; lane < kCell; lane += kWidth) Vec(0.0f).store(out + lane);
    TAILFUSE_UNROLL
    for (int c = 0; c < kChannels; ++c) out[c] = totals[r * kChannels + c] + product.bias[c];
  }
}

template <int kChannels = 4>
void multiply_narrow(const Product& shared) {
  if constexpr (kChannels > 1) {
    if (shared.channels < kChannels) return multiply_narrow<kChannels - 1>(shared);
  }
  constexpr int kFit = (TAILFUSE_REGISTERS - kChannels - 3) / kChannels;
  constexpr int kRows = kFit < kMostRows ? kFit : kMostRows;
  const Product product = shared;
  for (Index row = 0; row < product.row_count; row += kRows)
    multiply_narrow_rows<kRows, kChannels>(product, product.rows + row, product.row_count - row);
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
