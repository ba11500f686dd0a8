// Weighted sums of a few arrays.
#pragma once

#include "cpu/kernels/vec.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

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

}  // namespace tailfuse::cpu::TAILFUSE_ISA
