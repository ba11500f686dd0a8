// The micro-kernel for convolutions with few input and few output channels. With one vector of
// outputs, `multiply` loads a value for each multiply-add. But neighbouring positions read the same
// values through different taps, so this keeps a run's weights in registers and loads each value
// once. Every sum takes its terms in the same order, so the two give the same bits.
#pragma once

#include "cpu/kernels/multiply.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

inline constexpr int kStripRows = 8;
inline constexpr int kMostStripDepth = 4;
inline constexpr int kLeastStripTaps = 3;
inline constexpr int kMostStripTaps = 4;

// Neighbouring rows of a line. The first `done` belong to the strip before.
struct Strip {
  const Row* rows = nullptr;
  Index done = 0;
};

// One strip alone has too few sums under way to hide their latency.
template <class Terms, int kDepth, int kTaps>
void multiply_strip_pair(const Product& product, const Strip* strips) {
  Vec sums[2][kStripRows];
  const auto each_sum = [&](auto body) __attribute__((always_inline)) {
    unrolled<2 * kStripRows>([&](auto i) __attribute__((always_inline)) {
      body(sums[i / kStripRows][i % kStripRows], strips[i / kStripRows].rows[i % kStripRows].out,
           0);
    });
  };
  each_sum([](Vec& sum, Index, int) __attribute__((always_inline)) { sum = 0.0f; });
  const float* const starts[] = {product.input + strips[0].rows->input,
                                 product.input + strips[1].rows->input};
  for (const TapRun* run = product.runs; run != product.runs + product.run_count; ++run) {
    Vec w[kTaps * kDepth];
    TAILFUSE_UNROLL
    for (int k = 0; k < kTaps * kDepth; ++k)
      w[k] = Vec::load(product.weights + run->weights + Index{k} * kCell);
    const float* const inputs[] = {starts[0] + run->input, starts[1] + run->input};
    unrolled<2 * (kStripRows + kTaps - 1) * kDepth>([&](auto i) __attribute__((always_inline)) {
      const Vec x = Terms::spread(inputs[i % 2] + i / 2);
      TAILFUSE_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) {
        if (const int r = i / 2 / kDepth - tap; r >= 0 && r < kStripRows)
          Terms::template add<true>(sums[i % 2][r], x, w[tap * kDepth + i / 2 % kDepth]);
      }
      asm volatile("" ::: "memory");  // Or later loads move up, and spill the sums.
    });
  }

  finish_sums(product, each_sum);
  float* const out = product.out;
  const Strip copies[] = {strips[0], strips[1]};  // Stores cannot change these.
  unrolled<2 * kStripRows>([&](auto i) __attribute__((always_inline)) {
    constexpr int kRow = i % kStripRows;
    const Strip& strip = copies[i / kStripRows];
    if (kRow >= strip.done) sums[i / kStripRows][kRow].store(out + strip.rows[kRow].out);
  });
}

using StripKernel = void (*)(const Product&, const Strip*);

// Null unless a run's weights fit beside the sums.
template <class Terms, int kDepth = kMostStripDepth, int kTaps = kMostStripTaps>
StripKernel strip_kernel(Index depth, Index taps) {
  if constexpr (kWidth == kCell && 2 * kStripRows + kDepth * kTaps + 2 <= TAILFUSE_REGISTERS) {
    if (depth == kDepth && taps == kTaps) return multiply_strip_pair<Terms, kDepth, kTaps>;
  }
  if constexpr (kTaps > kLeastStripTaps) {
    return strip_kernel<Terms, kDepth, kTaps - 1>(depth, taps);
  } else if constexpr (kDepth > 1) {
    return strip_kernel<Terms, kDepth - 1>(depth, taps);
  }
  return nullptr;
}

template <class Terms>
void multiply_or_slide(const Product& product) {
  const Index line = product.line;
  // A line's last strip overlaps the one before, and a short line would waste too much on that.
  const bool suits =
      product.channels <= kCell && line >= kStripRows && 7 * (-line & (kStripRows - 1)) <= line;
  const StripKernel kernel =
      suits ? strip_kernel<Terms>(product.depth, product.runs->taps) : nullptr;
  if (kernel == nullptr) return multiply<Terms>(product);

  Strip pair[2];
  Index count = 0;
  for (const Row* rows = product.rows; rows != product.rows + product.row_count; rows += line) {
    for (Index first = 0; first < line; first += kStripRows) {
      const Index done = first + kStripRows > line ? first + kStripRows - line : 0;
      pair[count++ % 2] = {rows + first - done, done};
      if (count % 2 == 0) kernel(product, pair);
    }
  }
  if (count % 2 == 1) {
    pair[1] = {pair[0].rows, kStripRows};
    kernel(product, pair);
  }
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
