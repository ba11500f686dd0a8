// The micro-kernels for a few rows. They wait for memory, so each follows several rows of the
// weights at once, and prefetches the same place in the rows that come next.
#pragma once

#include "cpu/contraction/direct/kernels.h"
#include "cpu/kernels/multiply.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

inline constexpr int kStreams = 8;

template <int kTerms>
TAILFUSE_INLINE void add_terms(const direct::UnpackedProduct& product, Index term) {
  const float* const weights = product.weights + term * product.pitch;
  const auto add = [&](Index channel, auto load) __attribute__((always_inline)) {
    Vec w[kTerms];
    unrolled<kTerms>([&](auto k) __attribute__((always_inline)) {
      w[k] = load(weights + k * product.pitch + channel);
    });
    for (const Row* row = product.rows; row != product.rows + product.row_count; ++row) {
      const float* const x = product.input + row->input + term;
      Vec sum = w[0] * x[0];
      unrolled<kTerms - 1>([&](auto k)
                               __attribute__((always_inline)) { sum = w[k + 1] * x[k + 1] + sum; });
      float* const out =
          product.out + row->out + channel / kCell * product.out_per_slab + channel % kCell;
      (Vec::load(out) + sum).store(out);
    }
  };
  Index channel = 0;
  for (; channel + kWidth <= product.channels; channel += kWidth) {
    add(channel, [&](const float* from) __attribute__((always_inline)) {
      if (channel % kCell == 0) __builtin_prefetch(from + kTerms * product.pitch, 0, 2);
      return Vec::load(from);
    });
  }
  if (channel == product.channels) return;
  add(channel, [&](const float* from) __attribute__((always_inline)) {
    Vec part = 0.0f;
    __builtin_memcpy(&part, from, (product.channels - channel) * sizeof(float));
    return part;
  });
}

inline void multiply_by_terms(const direct::UnpackedProduct& shared) {
  const direct::UnpackedProduct product = shared;
  Index term = 0;
  for (; term + kStreams <= product.depth; term += kStreams) add_terms<kStreams>(product, term);
  for (; term < product.depth; ++term) add_terms<1>(product, term);
}

inline void multiply_by_channels(const direct::UnpackedProduct& shared) {
  const direct::UnpackedProduct product = shared;
  constexpr int kAtOnce = kWidth < kStreams ? kWidth : kStreams;
  for (Index first = 0; first < product.channels; first += kAtOnce) {
    const Index count = product.channels - first < kAtOnce ? product.channels - first : kAtOnce;
    const float* weights[kAtOnce];
    for (int c = 0; c < kAtOnce; ++c)
      weights[c] = product.weights + (first + (c < count ? c : 0)) * product.pitch;
    for (const Row* row = product.rows; row != product.rows + product.row_count; ++row) {
      const Index ahead = row == product.rows ? kAtOnce * product.pitch : 0;
      Vec sums[kAtOnce];
      unrolled<kAtOnce>([&](auto c) __attribute__((always_inline)) { sums[c] = 0.0f; });
      for (Index k = 0; k < product.depth; k += kCell) {
        unrolled<kAtOnce>([&](auto c) __attribute__((always_inline)) {
          __builtin_prefetch(weights[c] + k + ahead, 0, 2);
          unrolled<kVecsPerCell>([&](auto v) __attribute__((always_inline)) {
            sums[c] = Vec::load(weights[c] + k + v * kWidth) *
                          Vec::load(product.input + row->input + k + v * kWidth) +
                      sums[c];
          });
        });
      }
      const Vec totals = lane_totals<kWidth>(
          [&](int c) __attribute__((always_inline)) { return c < kAtOnce ? sums[c] : Vec(0.0f); },
          0);
      float* const out =
          product.out + row->out + first / kCell * product.out_per_slab + first % kCell;
      for (Index c = 0; c < count; ++c) out[c] += totals.raw[c];
    }
  }
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
