// Adds a square of one of Strassen's products to its parts of the result.
#pragma once

#include "cpu/contraction/streamed/kernels.h"
#include "cpu/kernels/copy.h"
#include "math/pointwise.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

using namespace streamed;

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
