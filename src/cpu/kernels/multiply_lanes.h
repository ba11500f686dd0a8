// The micro-kernel under depthwise convolutions. Inputs and weights are both whole cells.
#pragma once

#include "cpu/kernels/multiply.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

// All slabs of these rows, so that an input with channels innermost is read in order.
template <int kRows>
TAILFUSE_INLINE void multiply_lanes_of(const Product& product, Index pitch, const Row* rows) {
  Index starts[kRows];
  TAILFUSE_UNROLL
  for (int r = 0; r < kRows; ++r) starts[r] = rows[r].input;
  const Row* const next =
      product.rows + product.row_count - rows >= Index{2} * kRows ? rows + kRows : rows;
  const float* const newest =
      product.input + (product.run_count > 0 ? product.runs[product.run_count - 1].input : 0);
  for (Index slab = 0; slab * kCell < product.channels; ++slab) {
    // What the next rows read first and write. The hardware follows neither so many streams nor
    // such short ones.
    TAILFUSE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      __builtin_prefetch(newest + slab * kCell + next[r].input);
      __builtin_prefetch(product.out + slab * product.out_per_slab + next[r].out, 1);
    }
    Vec sums[kRows][kVecsPerCell];
    TAILFUSE_UNROLL
    for (int i = 0; i < kRows * kVecsPerCell; ++i) sums[i / kVecsPerCell][i % kVecsPerCell] = 0.0f;
    for (const TapRun* run = product.runs; run != product.runs + product.run_count; ++run) {
      const float* weights = product.weights + slab * product.weights_per_slab + run->weights;
      const float* input = product.input + slab * kCell + run->input;
      const float* const end = weights + product.depth * kCell;
      do {
        asm("" : "+r"(input));  // Or the compiler keeps a pointer for each row, and spills them.
        TAILFUSE_UNROLL
        for (Index v = 0; v < kVecsPerCell; ++v) {
          const Vec w = Vec::load(weights + v * kWidth);
          TAILFUSE_UNROLL
          for (int r = 0; r < kRows; ++r)
            sums[r][v] = Vec::load(input + starts[r] + v * kWidth) * w + sums[r][v];
        }
        input += pitch;
      } while ((weights += kCell) != end);
    }
    float* const out = product.out + slab * product.out_per_slab;
    TAILFUSE_UNROLL
    for (Index v = 0; v < kVecsPerCell; ++v) {
      const Vec bias = Vec::load(product.bias + slab * kCell + v * kWidth);
      Vec results[kRows];
      TAILFUSE_UNROLL
      for (int r = 0; r < kRows; ++r) results[r] = sums[r][v] + bias;
      clamp_sums(product.clamp, results);
      TAILFUSE_UNROLL
      for (int r = 0; r < kRows; ++r) results[r].store(out + rows[r].out + v * kWidth);
    }
  }
}

template <int kRows = kMostRows / kVecsPerCell>
void multiply_lanes_from(const Product& shared, Index pitch, Index row) {
  const Product product = shared;
  for (; row + kRows <= product.row_count; row += kRows)
    multiply_lanes_of<kRows>(product, pitch, product.rows + row);
  if constexpr (kRows > 1) {
    if (row < product.row_count) multiply_lanes_from<kRows / 2>(shared, pitch, row);
  }
}

inline void multiply_lanes(const Product& product, Index pitch) {
  multiply_lanes_from(product, pitch, 0);
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
