// A thread's accumulators.
#pragma once

#include "cuda/kernels/tail.h"

namespace tailfuse::cuda {

template <Pipeline kPipe>
struct Sums {
  static constexpr int kRegisters = kPipe.columns / 2;  // Of one set.
  static constexpr int kCount = kPipe.sets * kRegisters;

  // Calls visit(register, its number).
  template <class Visit>
  TAILFUSE_INLINE void for_each(Visit visit) {
    TAILFUSE_UNROLL
    for (int i = 0; i < kCount; ++i) visit(sets[i / kRegisters][i % kRegisters], i);
  }
  TAILFUSE_INLINE void pin() {
    if constexpr (kPipe.core == Core::wgmma) for_each([](float& sum, int) { ptx::pin(sum); });
  }

  // Each plane, row and column phase of a tile has its own set.
  template <Layout kLayout>
  TAILFUSE_INLINE float at(Slot s) const {
    constexpr int kPhases = kLayout.run / 2;
    return sets[(s.z * kLayout.rows + s.y) * kPhases + s.x % kPhases]
               [s.x / kLayout.run * 4 + 2 * s.c + s.x % kLayout.run / kPhases];
  }

  // The way back, from a register's number.
  template <Layout kLayout>
  static TAILFUSE_INLINE Slot slot_of(int number) {
    constexpr int kPhases = kLayout.run / 2;
    const int set = number / kRegisters;
    const int i = number % kRegisters;
    return {i / 2 % 2, set / kPhases / kLayout.rows, set / kPhases % kLayout.rows,
            i / 4 * kLayout.run + i % 2 * kPhases + set % kPhases};
  }

  // In all of the warp's lanes.
  TAILFUSE_INLINE bool are_finite() {
    float largest = 0;
    for_each([&](float sum, int) { largest = ptx::max_or_nan(largest, ptx::absolute(sum)); });
    return ptx::ballot(!is_finite(largest)) == 0;
  }

  // An operand that tensor cores cannot take leaves sums that are not finite, and not always the
  // right ones. This replaces each sum by mend(sum, its number), in a loop that stays rolled.
  template <class Mend>
  TAILFUSE_INLINE void repair(Mend mend) {
    TAILFUSE_ROLLED
    for (int number = 0; number < kCount; ++number) {
      float sum = 0;
      for_each([&](float each, int i) { sum = i == number ? each : sum; });
      sum = mend(sum, number);
      for_each([&](float& each, int i) { each = i == number ? sum : each; });
    }
  }

  float sets[kPipe.sets][kRegisters];
};

}  // namespace tailfuse::cuda
