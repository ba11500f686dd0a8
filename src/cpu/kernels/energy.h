// Sums of fourth powers, by which the screens judge the size of operands.
#pragma once

#include "cpu/kernels/copy.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

TAILFUSE_INLINE Vec fourth_power(Vec x) { return (x * x) * (x * x); }

// All cells are summed in the same order.
inline void add_energies(float* energies, const float* cells, Index count, Index first_lane,
                         Index end_lane) {
  Mask counted[kVecsPerCell];
  for (int v = 0; v < kVecsPerCell; ++v)
    counted[v] = lanes_within(Index{v} * kWidth, first_lane, end_lane);
  const auto of_vector = [&](const float* cell, int v) __attribute__((always_inline)) {
    return fourth_power(select(counted[v], Vec::load(cell + Index{v} * kWidth), 0.0f));
  };
  for (Index i = 0; i < count; i += kWidth) {
    const auto of_cell = [&](int j) __attribute__((always_inline)) {
      const float* cell = cells + (i + j) * kCell;
      Vec sum = of_vector(cell, 0);
      TAILFUSE_UNROLL
      for (int v = 1; v < kVecsPerCell; ++v) sum = of_vector(cell, v) + sum;
      return sum;
    };
    (Vec::load(energies + i) + lane_totals<kWidth>(of_cell, 0)).store(energies + i);
  }
}

inline void add_gains(float* powers, float* sums, const float* cells, Index count) {
  for (int lane = 0; lane < kCell; lane += kWidth) {
    Vec sum = 0.0f;
    Vec power = 0.0f;
    for (Index i = 0; i < count; ++i) {
      const Vec x = Vec::load(cells + i * kCell + lane);
      sum = sum + x;
      power = fourth_power(x) + power;
    }
    (sum + Vec::load(sums + lane)).store(sums + lane);
    (power + Vec::load(powers + lane)).store(powers + lane);
  }
}

inline void widen_bit_range(std::int32_t* range, const Plane& plane) {
  Mask least = range[0] - Mask{};
  Mask most = range[1] - Mask{};
  const auto add = [&](Vec x) __attribute__((always_inline)) {
    const auto bits = reinterpret_cast<Mask>(math::abs(x).raw);
    least = bits < least ? bits : least;
    most = bits > most ? bits : most;
  };
  for (Index row = 0; row < plane.outer.count; ++row) {
    const float* in = plane.in[0] + row * plane.outer.stride[1];
    if (plane.inner.stride[1] == 1 && plane.inner.count >= kWidth) {
      for_each_piece(0, plane.inner.count, kWidth, [&](Index i) { add(Vec::load(in + i)); });
    } else {
      for (Index i = 0; i < plane.inner.count; ++i) add(in[i * plane.inner.stride[1]]);
    }
  }
  for (int lane = 0; lane < kWidth; ++lane) {
    range[0] = least[lane] < range[0] ? least[lane] : range[0];
    range[1] = most[lane] > range[1] ? most[lane] : range[1];
  }
}

inline float energy(const float* floats, Index count) {
  Vec sums[2] = {0.0f, 0.0f};
  Index i = 0;
  for (; i + Index{2} * kWidth <= count; i += Index{2} * kWidth) {
    sums[0] = fourth_power(Vec::load(floats + i)) + sums[0];
    sums[1] = fourth_power(Vec::load(floats + i + kWidth)) + sums[1];
  }
  WideSum total{};
  total.add(sums[0] + sums[1]);
  auto sum = static_cast<float>(total.total());
  for (; i < count; ++i) sum += (floats[i] * floats[i]) * (floats[i] * floats[i]);
  return sum;
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
