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

// A tile's channels are cut into so many stretches, each of which is read in the order of memory.
// On Zen 5, neighbouring rows side by side come as little as half as fast.
inline constexpr int kStretches = 4;

// The sums of one channel in each stretch. The rows share the loading of each weight.
template <int kRows, class Weight>
TAILFUSE_INLINE void add_channels(const direct::UnpackedProduct& product, const Row* rows,
                                  Index first, Index stretch) {
  constexpr Index kLine = kCell * sizeof(float) / sizeof(Weight);
  constexpr Index kLinesAhead = 24;
  const float* inputs[kRows];
  for (int r = 0; r < kRows; ++r) inputs[r] = product.input + rows[r].input;
  const Weight* weights[kStretches];
  for (Index c = 0, channel = first; c < kStretches; ++c, channel += stretch)
    weights[c] = static_cast<const Weight*>(product.weights) +
                 (channel < product.channels ? channel : first) * product.pitch;
  Vec sums[kRows][kStretches];
  unrolled<kRows * kStretches>(
      [&](auto i) __attribute__((always_inline)) { sums[i / kStretches][i % kStretches] = 0.0f; });
  const auto add_cell = [&](Index k) __attribute__((always_inline)) {
    unrolled<kStretches * kVecsPerCell>([&](auto i) __attribute__((always_inline)) {
      constexpr int kChannel = i / kVecsPerCell;
      const Index at = k + Index{i % kVecsPerCell} * kWidth;
      const Vec w = load_raw<Floats>(weights[kChannel] + at);
      unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
        sums[r][kChannel] = w * Vec::load(inputs[r] + at) + sums[r][kChannel];
      });
    });
  };
  Index k = 0;
  for (; k + kLine <= product.depth; k += kLine) {
    unrolled<kStretches>([&](auto c) __attribute__((always_inline)) {
      const Weight* const later = weights[c] + k + kLinesAhead * kLine;
      product.spares_caches ? __builtin_prefetch(later, 0, 0) : __builtin_prefetch(later);
    });
    unrolled<kLine / kCell>([&](auto i)
                                __attribute__((always_inline)) { add_cell(k + i * kCell); });
  }
  if (kLine > kCell && k < product.depth) add_cell(k);
  unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
    const Vec totals = lane_totals<kWidth>(
        [&](int c)
            __attribute__((always_inline)) { return c < kStretches ? sums[r][c] : Vec(0.0f); },
        0);
    for (Index c = 0, channel = first; c < kStretches && channel < product.channels;
         ++c, channel += stretch)
      product.out[rows[r].out + channel / kCell * product.out_per_slab + channel % kCell] +=
          totals.raw[c];
  });
}

template <class Weight, int kRows = TAILFUSE_REGISTERS / 8>
void multiply_by_channels(const direct::UnpackedProduct& shared) {
  if constexpr (kRows > 1) {
    if (shared.row_count < kRows) return multiply_by_channels<Weight, kRows - 1>(shared);
  }
  direct::UnpackedProduct product = shared;
  product.spares_caches =
      product.spares_caches && product.row_count == kRows;  // Or they come again.
  const Index stretch = (product.channels + kStretches - 1) / kStretches;
  const Row* const end = product.rows + product.row_count;
  for (Index first = 0; first < stretch; ++first) {
    const Row* rows = product.rows;
    for (; end - rows >= kRows; rows += kRows)
      add_channels<kRows, Weight>(product, rows, first, stretch);
    for (; kRows > 1 && rows != end; ++rows) add_channels<1, Weight>(product, rows, first, stretch);
  }
}

template <class Weight>
inline constexpr direct::UnpackedKernels kUnpacked = {multiply_by_terms<Weight>,
                                                      multiply_by_channels<Weight>};

}  // namespace tailfuse::cpu::TAILFUSE_ISA
