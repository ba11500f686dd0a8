// A pointwise formula over the cells of a plane.
#pragma once

#include "cpu/kernels/vec.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

// With kFixed, the operands after the first are the same all along the inner loop.
template <class Formula, int kOperands, bool kFixed>
TAILFUSE_INLINE void map_plane(const Plane plane) {
  for (Index row = 0; row < plane.outer.count; ++row) {
    float* out = plane.out + row * plane.outer.stride[0];
    const float* in[kOperands];
    Vec x[kOperands][kVecsPerCell];
    const auto load = [&](int i) __attribute__((always_inline)) {
      TAILFUSE_UNROLL
      for (int v = 0; v < kVecsPerCell; ++v) x[i][v] = Vec::load(in[i] + Index{v} * kWidth);
    };
    TAILFUSE_UNROLL
    for (int i = 0; i < kOperands; ++i) {
      in[i] = plane.in[i] + row * plane.outer.stride[i + 1];
      if (kFixed && i > 0) load(i);
    }
    for (Index left = plane.inner.count; left > 0; --left, out += plane.inner.stride[0]) {
      TAILFUSE_UNROLL
      for (int i = 0; i < (kFixed ? 1 : kOperands); ++i) {
        load(i);
        in[i] += plane.inner.stride[i + 1];
      }
      TAILFUSE_UNROLL
      for (int v = 0; v < kVecsPerCell; ++v) {
        [&]<int... kI>(std::integer_sequence<int, kI...>) __attribute__((always_inline)) {
          Formula::apply(x[kI][v]...).store(out + Index{v} * kWidth);
        }(std::make_integer_sequence<int, kOperands>{});
      }
    }
  }
}

template <class Formula, int kOperands>
void map(const Plane& plane) {
  if constexpr (kOperands > 1) {
    if (plane.inner.stride[2] == 0 && plane.inner.stride[3] == 0)
      return map_plane<Formula, kOperands, true>(plane);
  }
  map_plane<Formula, kOperands, false>(plane);
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
