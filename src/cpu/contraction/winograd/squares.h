// Winograd's last two output transforms at once. What passes between them stays in registers.
#pragma once

#include "cpu/contraction/winograd/transforms.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

// Calls emit(j, outputs) for each output j along the inner axis, with those along the outer one.
template <int kPoints, int kOutputs, class Emit>
TAILFUSE_INLINE void from_square(const Transform& outer, const Transform& inner, const float* in,
                                 Emit emit) {
  Vec between[kPoints][kOutputs];
  unrolled<kPoints>([&](auto i) __attribute__((always_inline)) {
    asm volatile("" : "+r"(in));
    if (i + 1 < kPoints || outer.has_last_point) {
      from_points<kPoints, kOutputs>(inner, in, [&](auto j, Vec sum) { between[i][j] = sum; });
    } else {
      unrolled<kOutputs>([&](auto j) { between[i][j] = -0.0f; });
    }
    unrolled<kOutputs>([&](auto j) { settle(between[i][j]); });
    in += outer.in_step;
  });
  unrolled<kOutputs>([&](auto j) __attribute__((always_inline)) {
    Vec y[kOutputs];
    combine_points<kPoints, kOutputs>(
        true, [&](int i) __attribute__((always_inline)) { return between[i][j]; },
        [&](auto i, Vec sum) { y[i] = sum; });
    emit(j, y);
  });
}

template <int kPoints, int kOutputs>
[[gnu::noinline]] void scatter_square_patches(const Scatter& shared, const Transform outer,
                                              const Transform inner) {
  const Scatter scatter = shared;
  for_each_patch(
      scatter, 1,
      [&](const Line*, std::uint64_t skipped, const float* in, Index start, Vec bias)
          __attribute__((always_inline)) {
            from_square<kPoints, kOutputs>(
                outer, inner, in, [&](auto j, Vec(&y)[kOutputs]) __attribute__((always_inline)) {
                  if (skipped == 0 || !skips(skipped, inner, j))
                    store_outputs(scatter, outer, skipped, start + j * inner.out_step, bias, y);
                });
          });
}

template <int kPoints, int kOutputs, int kWindow>
[[gnu::noinline]] void pool_square_patches(const Scatter& shared, Transform outer,
                                           Transform inner) {
  const Scatter scatter = shared;
  outer.has_last_point = inner.has_last_point = true;
  for_each_patch(
      scatter, 1,
      [&](const Line*, std::uint64_t skipped, const float* in, Index start, Vec bias)
          __attribute__((always_inline)) {
            Vec most[kOutputs / kWindow];
            from_square<kPoints, kOutputs>(
                outer, inner, in, [&](auto j, Vec(&y)[kOutputs]) __attribute__((always_inline)) {
                  unrolled<kOutputs / kWindow>([&](auto i) __attribute__((always_inline)) {
                    Vec own = y[i * kWindow];
                    TAILFUSE_UNROLL
                    for (int k = 1; k < kWindow; ++k) own = larger(y[i * kWindow + k], own);
                    most[i] = j % kWindow == 0 ? own : larger(own, most[i]);
                    if (j % kWindow + 1 == kWindow &&
                        (skipped == 0 ||
                         !(skips(skipped, outer, i) || skips(skipped, inner, j / kWindow)))) {
                      (most[i] + bias)
                          .store(scatter.tile +
                                 (start + i * outer.out_step + j / kWindow * inner.out_step));
                    }
                  });
                });
          });
}

inline void scatter_squares(const Scatter& scatter, const Transform& outer,
                            const Transform& inner) {
  with_sizes(outer, [&](auto points, auto outputs) {
    if constexpr (has_squares(kWidth, points)) {
      if (scatter.pooled_outputs == 1)
        return scatter_square_patches<points, outputs>(scatter, outer, inner);
      with_constant<2, kMostPooled>(scatter.pooled_outputs, [&](auto window) {
        if constexpr (outputs % window == 0)
          pool_square_patches<points, outputs, window>(scatter, outer, inner);
      });
    }
  });
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
