// The micro-kernels for a few rows. They wait for memory, so each follows several rows of the
// weights at once, and prefetches the same place in the rows that come next.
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

// So many rows share the loading of each weight.
template <int kRows, int kChannels, class Weight>
TAILFUSE_INLINE void add_channels(const direct::UnpackedProduct& product, const Row* rows,
                                  Index first) {
  const Index count = product.channels - first < kChannels ? product.channels - first : kChannels;
  const Weight* weights[kChannels];
  for (int c = 0; c < kChannels; ++c)
    weights[c] =
        static_cast<const Weight*>(product.weights) + (first + (c < count ? c : 0)) * product.pitch;
  const Index ahead = rows == product.rows ? kChannels * product.pitch : 0;
  Vec sums[kRows][kChannels];
  unrolled<kRows * kChannels>(
      [&](auto i) __attribute__((always_inline)) { sums[i / kChannels][i % kChannels] = 0.0f; });
  for (Index k = 0; k < product.depth; k += kCell) {
    unrolled<kChannels * kVecsPerCell>([&](auto i) __attribute__((always_inline)) {
      constexpr int kChannel = i / kVecsPerCell;
      const Index at = k + Index{i % kVecsPerCell} * kWidth;
      if (i % kVecsPerCell == 0) __builtin_prefetch(weights[kChannel] + k + ahead, 0, 2);
      const Vec w = load_raw<Floats>(weights[kChannel] + at);
      unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
        sums[r][kChannel] = w * Vec::load(product.input + rows[r].input + at) + sums[r][kChannel];
      });
    });
  }
  unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
    const Vec totals = lane_totals<kWidth>(
        [&](int c)
            __attribute__((always_inline)) { return c < kChannels ? sums[r][c] : Vec(0.0f); },
        0);
    float* const out =
        product.out + rows[r].out + first / kCell * product.out_per_slab + first % kCell;
    for (Index c = 0; c < count; ++c) out[c] += totals.raw[c];
  });
}

template <class Weight, int kRows = TAILFUSE_REGISTERS / 8>
void multiply_by_channels(const direct::UnpackedProduct& shared) {
  if constexpr (kRows > 1) {
    if (shared.row_count < kRows) return multiply_by_channels<Weight, kRows / 2>(shared);
  }
  const direct::UnpackedProduct product = shared;
  constexpr int kChannels = kWidth < kStreams || kRows * kStreams > kAccumulators ? 4 : kStreams;
  const Row* const end = product.rows + product.row_count;
  for (Index first = 0; first < product.channels; first += kChannels) {
    const Row* rows = product.rows;
    for (; end - rows >= kRows; rows += kRows)
      add_channels<kRows, kChannels, Weight>(product, rows, first);
    for (; kRows > 1 && rows != end; ++rows)
      add_channels<1, kChannels, Weight>(product, rows, first);
  }
}

template <class Weight>
inline constexpr direct::UnpackedKernels kUnpacked = {multiply_by_terms<Weight>,
                                                      multiply_by_channels<Weight>};

}  // namespace tailfuse::cpu::TAILFUSE_ISA
