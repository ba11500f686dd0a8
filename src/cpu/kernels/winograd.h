// Winograd's transforms along one axis, on cells. The matrices are constants of the code.
#pragma once

#include "cpu/kernels/vec.h"
#include "plan/winograd_matrices.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

template <int kPoints = plan::kMostPoints, class Body>
TAILFUSE_INLINE void with_points(int points, Body body) {
  if constexpr (kPoints > 3) {
    if (points < kPoints) return with_points<kPoints - 1>(points, body);
  }
  body(Constant<kPoints>{});
}

// Columns kFirst, kFirst + kStep, ... of a row of the input matrix, times `d`. Adding to -0 is
// free.
template <int kPoints, int kRow, int kFirst, int kStep>
TAILFUSE_INLINE Vec input_row(const Vec* d) {
  Vec sum = -0.0f;
  unrolled<kPoints>([&](auto j) __attribute__((always_inline)) {
    constexpr auto kFactor = static_cast<float>(plan::input_matrix(kPoints)[kRow][j]);
    if constexpr (j % kStep == kFirst && kFactor != 0) sum = d[j] * kFactor + sum;
  });
  return sum;
}

template <int kPoints>
TAILFUSE_INLINE void to_points(float* out, Index out_step, const float* in, Index in_step) {
  Vec d[kPoints];
  TAILFUSE_UNROLL
  for (int j = 0; j < kPoints; ++j) d[j] = Vec::load(in + j * in_step);
  unrolled<kPoints>([&](auto i) __attribute__((always_inline)) {
    constexpr int kPairs = plan::point_pairs(kPoints);
    if constexpr (i >= 2 * kPairs) {
      input_row<kPoints, i, 0, 1>(d).store(out + i * out_step);
    } else if constexpr (i % 2 == 0) {
      const Vec even = input_row<kPoints, i, 0, 2>(d);
      const Vec odd = input_row<kPoints, i, 1, 2>(d);
      (even + odd).store(out + i * out_step);
      (even - odd).store(out + (i + 1) * out_step);
    }
  });
}

// Calls emit(j, value) for each output.
template <int kPoints, class Emit>
TAILFUSE_INLINE void from_points(const Transform& transform, const float* in, Emit emit) {
  constexpr int kPairs = plan::point_pairs(kPoints);
  const auto point = [&](int i) { return Vec::load(in + i * transform.in_step); };
  Vec by_parity[2][kPairs];
  TAILFUSE_UNROLL
  for (int p = 0; p < kPairs; ++p) {
    const Vec plus = point(2 * p);
    const Vec minus = point(2 * p + 1);
    by_parity[0][p] = plus + minus;
    by_parity[1][p] = plus - minus;
  }
  const auto output = [&](auto j) __attribute__((always_inline)) {
    Vec sum = j == 0 && kPoints % 2 == 0 ? point(kPoints - 2) : -0.0f;
    unrolled<kPairs>([&](auto p) __attribute__((always_inline)) {
      constexpr auto kFactor =
          static_cast<float>(plan::evaluation_matrix(kPoints, kPoints)[2 * p][decltype(j)::value]);
      sum = by_parity[j % 2][p] * kFactor + sum;
    });
    const bool last = j + 2 == kPoints || (j > 0 && j + 1 == transform.outputs);
    emit(j, last && transform.has_last_point ? sum + point(kPoints - 1) : sum);
    return last;
  };
  [&]<int... kJ>(std::integer_sequence<int, kJ...>) __attribute__((always_inline)) {
    (void)(output(Constant<kJ>{}) || ...);
  }(std::make_integer_sequence<int, kPoints - 1>{});
}

inline void transform_input(const Plane& shared, const Transform& given) {
  with_points(given.points, [plane = shared, transform = given](auto points) {
    for (Index row = 0; row < plane.outer.count; ++row) {
      float* out = plane.out + row * plane.outer.stride[0];
      const float* in = plane.in[0] + row * plane.outer.stride[1];
      for (Index left = plane.inner.count; left > 0; --left) {
        for (int lane = 0; lane < kCell; lane += kWidth)
          to_points<points>(out + lane, transform.out_step, in + lane, transform.in_step);
        out += plane.inner.stride[0];
        in += plane.inner.stride[1];
      }
    }
  });
}

inline void transform_output(float* out, const float* in, Index floats, const Transform& given) {
  with_points(given.points, [=, transform = given](auto points) {
    for (Index i = 0; i < floats; i += kWidth) {
      from_points<points>(transform, in + i,
                          [&](int j, Vec y) { y.store(out + i + j * transform.out_step); });
    }
  });
}

inline void scatter_output(const Scatter& shared, const Transform& given) {
  with_points(given.points, [scatter = shared, transform = given](auto points) {
    const float* in = scatter.in;
    for (const Patch* patch = scatter.patches; patch != scatter.patches + scatter.count;
         ++patch, in += kCell) {
      const Index start = scatter.start + patch->start;
      const std::uint64_t skipped = patch->skipped;
      const auto finish = [&](auto wanted) __attribute__((always_inline)) {
        for (int lane = 0; lane < kCell; lane += kWidth) {
          const Vec bias = Vec::load(scatter.bias + lane);
          from_points<points>(transform, in + lane, [&](int j, Vec y) {
            if (wanted(j)) (y + bias).store(scatter.tile + (start + lane + j * transform.out_step));
          });
        }
      };
      if (skipped == 0) {
        finish([](int) { return true; });
      } else if ((skipped & scatter.other_bits) == 0) {
        finish([&](int j) { return (skipped >> (scatter.bit + j * scatter.bit_step) & 1) == 0; });
      }
    }
  });
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
