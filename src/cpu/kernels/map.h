// A pointwise formula over the cells of a plane.
#pragma once

#include "cpu/kernels/bundle.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

// Sixteen registers hold the formulas of two vectors, and thirty-two those of four.
inline constexpr int kCellsAtOnce = kVecsPerCell == 1 ? 4 : 1;

// With kFixed, the operands after the first are the same all along the inner loop.
template <class Formula, int kOperands, bool kFixed>
TAILFUSE_INLINE void map_plane(const Plane plane) {
  Ahead ahead(plane);
  for (Index row = 0; row < plane.outer.count; ++row) {
    float* out = plane.out + row * plane.outer.stride[0];
    const float* in[kOperands];
    Vec fixed[kOperands][kVecsPerCell];
    TAILFUSE_UNROLL
    for (int i = 0; i < kOperands; ++i) {
      in[i] = plane.in[i] + row * plane.outer.stride[i + 1];
      TAILFUSE_UNROLL
      for (int v = 0; kFixed && v < kVecsPerCell; ++v)
        fixed[i][v] = Vec::load(in[i] + Index{v} * kWidth);
    }
    const auto step = [&]<int kCells, int... kI>(
                          Constant<kCells>,
                          std::integer_sequence<int, kI...>) __attribute__((always_inline)) {
      using Lanes = Bundle<kCells * kVecsPerCell>;
      const auto offset = [](int v, Index stride) {
        return v / kVecsPerCell * stride + Index{v % kVecsPerCell} * kWidth;
      };
      const Lanes y = Formula::apply(each_of<Lanes>([&](int v) __attribute__((always_inline)) {
        return kFixed && kI > 0 ? fixed[kI][v % kVecsPerCell]
                                : Vec::load(in[kI] + offset(v, plane.inner.stride[kI + 1]));
      })...);
      TAILFUSE_UNROLL
      for (int v = 0; v < kCells * kVecsPerCell; ++v) {
        float* const to = out + offset(v, plane.inner.stride[0]);
        if (plane.streams) {
          stream(to, y.at[v]);
        } else {
          y.at[v].store(to);
        }
      }
      ahead.template pass<kCells>();
      ((in[kI] += kCells * plane.inner.stride[kI + 1]), ...);
      out += kCells * plane.inner.stride[0];
    };
    constexpr auto kEach = std::make_integer_sequence<int, kOperands>{};
    Index left = plane.inner.count;
    for (; left >= kCellsAtOnce; left -= kCellsAtOnce) step(Constant<kCellsAtOnce>{}, kEach);
    for (; kCellsAtOnce > 1 && left > 0; --left) step(Constant<1>{}, kEach);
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
