// The micro-kernels for a few rows. They wait for memory, so each follows a few rows of the
// weights at once, and prefetches what comes next.
#pragma once

#include "cpu/contraction/direct/kernels.h"
#include "cpu/kernels/convert.h"
#include "cpu/kernels/multiply.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

inline constexpr int kStreams = 8;

template <int kTerms, class Weight>
TAILFUSE_INLINE void add_terms(const direct::UnpackedProduct& product, Index term) {
  const Weight* const weights = static_cast<const Weight*>(product.weights) + term * product.pitch;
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
    add(channel, [&](const Weight* from) __attribute__((always_inline)) {
      if (channel % kCell == 0) __builtin_prefetch(from + kTerms * product.pitch, 0, 2);
      return load_raw<Floats>(from);
    });
  }
  if (channel == product.channels) return;
  add(channel, [&](const Weight* from) __attribute__((always_inline)) {
    Weight part[kWidth]{};
    __builtin_memcpy(part, from, (product.channels - channel) * sizeof(Weight));
    return load_raw<Floats>(part);
  });
}

template <class Weight>
void multiply_by_terms(const direct::UnpackedProduct& shared) {
  const direct::UnpackedProduct product = shared;
  Index term = 0;
  for (; term + kStreams <= product.depth; term += kStreams)
    add_terms<kStreams, Weight>(product, term);
  for (; term < product.depth; ++term) add_terms<1, Weight>(product, term);
}

// The elements from a weight to one that is needed some kilobytes later, if so many rows are read
// side by side.
template <int kAtOnce, class Weight>
TAILFUSE_INLINE Index distance_ahead(const direct::UnpackedProduct& product) {
  constexpr Index kWeights = 8192 / sizeof(Weight) / kAtOnce;
  return product.depth > 2 * kWeights
             ? kWeights
             : (kWeights + product.depth - 1) / product.depth * kAtOnce * product.pitch;
}

// The sums of up to kStreams channels from `first` on, kAtOnce at a time. The rows share the
// loading of each weight.
template <int kRows, int kAtOnce, class Weight>
TAILFUSE_INLINE void add_channels(const direct::UnpackedProduct& product, const Row* rows,
                                  Index first, Index ahead) {
  constexpr int kChannels = kWidth < kStreams ? kWidth : kStreams;
  const Index count = product.channels - first < kChannels ? product.channels - first : kChannels;
  const float* inputs[kRows];
  for (int r = 0; r < kRows; ++r) inputs[r] = product.input + rows[r].input;
  Vec made[kRows][kChannels];
  for (int channel = 0; channel < kChannels; channel += kAtOnce) {
    const Weight* weights[kAtOnce];
    for (int c = 0; c < kAtOnce; ++c)
      weights[c] = static_cast<const Weight*>(product.weights) +
                   (first + (channel + c < count ? channel + c : 0)) * product.pitch;
    Vec sums[kRows][kAtOnce];
    unrolled<kRows * kAtOnce>(
        [&](auto i) __attribute__((always_inline)) { sums[i / kAtOnce][i % kAtOnce] = 0.0f; });
    const auto add_cell = [&](Index k) __attribute__((always_inline)) {
      unrolled<kAtOnce * kVecsPerCell>([&](auto i) __attribute__((always_inline)) {
        constexpr int kChannel = i / kVecsPerCell;
        const Index at = k + Index{i % kVecsPerCell} * kWidth;
        const Vec w = load_raw<Floats>(weights[kChannel] + at);
        unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
          sums[r][kChannel] = w * Vec::load(inputs[r] + at) + sums[r][kChannel];
        });
      });
    };
    constexpr Index kLine = kCell * sizeof(float) / sizeof(Weight);
    Index k = 0;
    for (; k + kLine <= product.depth; k += kLine) {
      unrolled<kAtOnce>([&](auto c) __attribute__((always_inline)) {
        const Weight* const later = weights[c] + k + ahead;
        product.spares_caches ? __builtin_prefetch(later, 0, 0) : __builtin_prefetch(later, 0, 2);
      });
      unrolled<kLine / kCell>([&](auto i)
                                  __attribute__((always_inline)) { add_cell(k + i * kCell); });
    }
    if (kLine > kCell && k < product.depth) add_cell(k);
    unrolled<kRows * kAtOnce>([&](auto i) __attribute__((always_inline)) {
      made[i / kAtOnce][channel + i % kAtOnce] = sums[i / kAtOnce][i % kAtOnce];
    });
  }
  for (int r = 0; r < kRows; ++r) {
    const Vec totals = lane_totals<kWidth>(
        [&](int c)
            __attribute__((always_inline)) { return c < kChannels ? made[r][c] : Vec(0.0f); },
        0);
    float* const out =
        product.out + rows[r].out + first / kCell * product.out_per_slab + first % kCell;
    for (Index c = 0; c < count; ++c) out[c] += totals.raw[c];
  }
}

// On Zen 5, two short rows at a time come from memory almost twice as fast as eight.
template <class Weight, int kRows = TAILFUSE_REGISTERS / 8>
void multiply_by_channels(const direct::UnpackedProduct& shared) {
  if constexpr (kRows > 1) {
    if (shared.row_count < kRows) return multiply_by_channels<Weight, kRows / 2>(shared);
  }
  const direct::UnpackedProduct product = shared;
  constexpr int kAtOnce = kRows > 2 || kWidth < kCell ? 4 : 2;
  const Index ahead = distance_ahead<kAtOnce, Weight>(product);
  const Row* const end = product.rows + product.row_count;
  for (Index first = 0; first < product.channels; first += kWidth < kStreams ? kWidth : kStreams) {
    const Row* rows = product.rows;
    for (; end - rows >= kRows; rows += kRows)
      add_channels<kRows, kAtOnce, Weight>(product, rows, first, rows == product.rows ? ahead : 0);
    for (; kRows > 1 && rows != end; ++rows) add_channels<1, 4, Weight>(product, rows, first, 0);
  }
}

template <class Weight>
inline constexpr direct::UnpackedKernels kUnpacked = {multiply_by_terms<Weight>,
                                                      multiply_by_channels<Weight>};

}  // namespace tailfuse::cpu::TAILFUSE_ISA
