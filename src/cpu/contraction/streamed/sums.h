// Strassen's sums: of its operands' parts, and of its products into the result.
#pragma once

#include "cpu/contraction/streamed/kernels.h"
#include "cpu/kernels/copy.h"
#include "math/pointwise.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

using namespace streamed;

template <int kTerms = kMostTerms>
void combine(float* out, const Term* shared, int count, Index cells) {
  if constexpr (kTerms > 1) {
    if (count < kTerms) return combine<kTerms - 1>(out, shared, count, cells);
  }
  Term terms[kTerms];
  TAILFUSE_UNROLL
  for (int t = 0; t < kTerms; ++t) terms[t] = shared[t];
  for (Index i = 0; i < cells * kCell; i += kCell, out += kCell) {
    TAILFUSE_UNROLL
    for (int lane = 0; lane < kCell; lane += kWidth) {
      Vec sum = Vec::load(terms[0].data + i + lane) * terms[0].factor;
      TAILFUSE_UNROLL
      for (int t = 1; t < kTerms; ++t)
        sum = Vec::load(terms[t].data + i + lane) * terms[t].factor + sum;
      sum.store(out + lane);
    }
  }
}

inline void add_square(const SquareSums& task) {
  constexpr Index kFloats = Index{kCell} * kCell;
  alignas(64) float turned[kFloats];
  for (Index row = 0; row < kCell; row += kSquareRows) {
    for (Index column = 0; column < kCell; column += kWidth)
      transpose_square<kWidth, kSquareRows>(turned + row * kCell + column, kCell,
                                            task.sums + column * kCell + row, kCell);
  }
  for (Index i = task.rows * kCell; i < kFloats; i += kWidth) Vec(0.0f).store(turned + i);
  float* const peaks = task.peaks;
  for (Index i = 0; peaks != nullptr && i < kFloats; i += kWidth)
    larger(math::abs(Vec::load(turned + i)), Vec::load(peaks + i)).store(peaks + i);
  for (Index p = 0; p < task.part_count; ++p) {
    const SquarePart part = task.parts[p];
    TAILFUSE_UNROLL
    for (Index i = 0; i < kFloats; i += kWidth) {
      Vec sum = Vec::load(turned + i) * part.sign;
      if (part.accumulates) sum = sum + Vec::load(part.out + i);
      if (part.bias != nullptr) sum = sum + Vec::load(part.bias + i % kCell);
      sum.store(part.out + i);
    }
  }
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
