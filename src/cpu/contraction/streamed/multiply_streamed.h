// The micro-kernels that read a linear layer's weights where they lie in memory.
#pragma once

#include "cpu/contraction/streamed/kernels.h"
#include "cpu/kernels/multiply.h"
#include "cpu/kernels/reduce.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

using namespace streamed;

inline constexpr int kPanelVecs = kPanelSlabs * kVecsPerCell;
inline constexpr int kStreamedRows = kAccumulators / kPanelVecs;

// It broadcasts the weights, and has rows of the input in its lanes.
template <int kVecs = kPanelVecs>
void multiply_streamed(const StreamedProduct& product) {
  if constexpr (kVecs > 1) {
    if (product.lanes <= (kVecs - 1) * kWidth) return multiply_streamed<kVecs - 1>(product);
  }
  constexpr int kRows = kStreamedRows;
  const auto for_each_sum = [&](auto visit) __attribute__((always_inline)) {
    TAILFUSE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float* out = product.out[r] + product.out_offset;
      asm volatile("" : "+r"(out));  // Or it works out every address beforehand, and spills them.
      TAILFUSE_UNROLL
      for (int v = 0; v < kVecs; ++v)
        visit(r, v,
              out + Index{v / kVecsPerCell} * kCell * kCell + Index{v % kVecsPerCell} * kWidth);
    }
  };

  Vec sums[kRows][kVecs];
  const float* rows[kRows];
  for_each_sum([&](int r, int v, const float* out) __attribute__((always_inline)) {
    if (v == 0) rows[r] = product.weights[r];
    if (v % kVecsPerCell == 0) __builtin_prefetch(out, 1);
    sums[r][v] = 0.0f;
  });

  const float* panel = product.panel;
  constexpr Index kPerTerm = Index{(kVecs + kVecsPerCell - 1) / kVecsPerCell} * kCell;
  const float* ahead = product.ahead;
  // What does not start on a cache line, as in most NumPy arrays, ends in one more.
  const float* const last = ahead + product.depth / kCell * product.ahead_per_cell - 1;
  TAILFUSE_UNROLL
  for (int r = 0; r < kRows; ++r) __builtin_prefetch(last + r * product.ahead_pitch, 0, 2);
  for (const float* piece : product.pieces) __builtin_prefetch(piece + product.depth - 1, 0, 2);
  for (Index done = 0; done < product.depth; done += kCell) {
    const float* line = ahead;
    unrolled<kCell>([&](auto k) __attribute__((always_inline)) {
      if constexpr (k % 2 == 0 && k / 2 < kRows) {
        __builtin_prefetch(line, 0, 2);
        line += product.ahead_pitch;
      }
      if constexpr (k % 4 == 3 && k / 4 < std::tuple_size_v<decltype(product.pieces)>)
        __builtin_prefetch(product.pieces[k / 4] + done, 0, 2);
      Vec x[kVecs];
      TAILFUSE_UNROLL
      for (int v = 0; v < kVecs; ++v) x[v] = Vec::load(panel + k * kPerTerm + Index{v} * kWidth);
      TAILFUSE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec w = rows[r][k];
        TAILFUSE_UNROLL
        for (int v = 0; v < kVecs; ++v) accumulate<(kVecs > 1)>(sums[r][v], w, x[v]);
      }
      asm volatile("" : "+r"(panel)::"memory");  // Or later loads move up, and spill the sums.
    });
    panel += kCell * kPerTerm;
    ahead += product.ahead_per_cell;
    TAILFUSE_UNROLL
    for (const float*& row : rows) {
      row += kCell;
      asm("" : "+r"(row));
    }
  }

  if (product.accumulates) {
    for_each_sum([&](int r, int v, float* out)
                     __attribute__((always_inline)) { (sums[r][v] + Vec::load(out)).store(out); });
  } else {
    for_each_sum([&](int r, int v, float* out)
                     __attribute__((always_inline)) { sums[r][v].store(out); });
  }
}

// A few rows of the input would leave most lanes empty, so this has the depth in them instead.
template <int kInputs = kPanelVecs>
void dot_streamed(const StreamedProduct& product, int first) {
  if constexpr (kInputs > 1) {
    if (product.lanes - first < kInputs) return dot_streamed<kInputs - 1>(product, first);
  }
  Vec sums[kStreamedRows][kInputs];
  TAILFUSE_UNROLL
  for (int i = 0; i < kStreamedRows * kInputs; ++i) sums[i / kInputs][i % kInputs] = 0.0f;
  for (Index k = 0; k < product.depth; k += kWidth) {
    TAILFUSE_UNROLL
    for (int r = 0; r < kStreamedRows; ++r) {
      __builtin_prefetch(product.ahead + r * product.ahead_pitch + k);
      const Vec w = Vec::load(product.weights[r] + k);
      TAILFUSE_UNROLL
      for (int i = 0; i < kInputs; ++i)
        sums[r][i] = w * Vec::load(product.panel + (first + i) * product.depth + k) + sums[r][i];
    }
  }
  TAILFUSE_UNROLL
  for (int r = 0; r < kStreamedRows; ++r) {
    float* out = product.out[r] + product.out_offset + first;
    TAILFUSE_UNROLL
    for (int i = 0; i < kInputs; ++i) {
      out[i] = Combiner<Reduction::short_sum>::across(sums[r][i]).raw[0] +
               (product.accumulates ? out[i] : 0.0f);
    }
  }
}

inline void dot_streamed(const StreamedProduct& product) {
  for (int first = 0; first < product.lanes; first += kPanelVecs) dot_streamed<>(product, first);
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
