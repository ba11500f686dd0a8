// Winograd's transforms along one axis, on cells. The matrices are constants of the code.
#pragma once

#include "cpu/contraction/winograd/kernels.h"
#include "cpu/kernels/multiply.h"
#include "cpu/kernels/winograd_matrices.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

using namespace winograd;

// Calls body(Constant<value>), for a value from kLeast to kMost.
template <int kLeast, int kMost, class Body>
TAILFUSE_INLINE void with_constant(int value, Body body) {
  if constexpr (kMost > kLeast) {
    if (value < kMost) return with_constant<kLeast, kMost - 1>(value, body);
  }
  body(Constant<kMost>{});
}

template <class Body>
TAILFUSE_INLINE void with_sizes(const Transform& transform, Body body) {
  with_constant<3, kMostPoints>(transform.points, [&](auto points) {
    with_constant<2, points - 1>(transform.outputs, [&](auto outputs) { body(points, outputs); });
  });
}

// Columns kFirst, kFirst + kStep, ... of a row of the input matrix, times `d`. Adding to -0 is
// free.
template <int kPoints, int kRow, int kFirst, int kStep>
TAILFUSE_INLINE Vec input_row(const Vec* d) {
  Vec sum = -0.0f;
  unrolled<kPoints>([&](auto j) __attribute__((always_inline)) {
    constexpr auto kFactor = static_cast<float>(input_matrix(kPoints)[kRow][j]);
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
    constexpr int kPairs = point_pairs(kPoints);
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

template <int kPoints, int kTaps>
[[gnu::noinline]] void evaluate_taps(const TapTransform& task) {
  constexpr int kPairs = point_pairs(kPoints);
  const float* in[kTaps];
  unrolled<kTaps>([&](auto j) __attribute__((always_inline)) { in[j] = task.in[j]; });
  float* const first = task.out;
  const Index step = task.out_step;
  const Index floats = task.cells * kCell;
  const int slots = task.slots;
  for (Index at = 0; at < floats; at += kWidth) {
    Vec g[kTaps];
    unrolled<kTaps>([&](auto j) __attribute__((always_inline)) { g[j] = Vec::load(in[j] + at); });
    const auto emit = [&](int point, Vec value) __attribute__((always_inline)) {
      if (point < slots) value.store(first + point * step + at);
    };
    unrolled<kPairs>([&](auto p) __attribute__((always_inline)) {
      Vec by_parity[2] = {-0.0f, -0.0f};
      unrolled<kTaps>([&](auto j) __attribute__((always_inline)) {
        constexpr auto kFactor =
            static_cast<float>(evaluation_matrix(kPoints, kTaps)[2 * decltype(p)::value][j]);
        by_parity[j % 2] = g[j] * kFactor + by_parity[j % 2];
      });
      emit(2 * p, by_parity[0] + by_parity[1]);
      emit(2 * p + 1, by_parity[0] - by_parity[1]);
    });
    if (kPoints % 2 == 0) emit(kPoints - 2, g[0]);
    emit(kPoints - 1, g[kTaps - 1]);
  }
}

// Calls emit(j, value) for each output, from the values of point(i).
template <int kPoints, int kOutputs, class Point, class Emit>
TAILFUSE_INLINE void combine_points(bool has_last_point, Point point, Emit emit) {
  constexpr int kPairs = point_pairs(kPoints);
  Vec by_parity[2][kPairs];
  TAILFUSE_UNROLL
  for (int p = 0; p < kPairs; ++p) {
    const Vec plus = point(2 * p);
    const Vec minus = point(2 * p + 1);
    by_parity[0][p] = plus + minus;
    by_parity[1][p] = plus - minus;
  }
  unrolled<kOutputs>([&](auto j) __attribute__((always_inline)) {
    Vec sum = j == 0 && kPoints % 2 == 0 ? point(kPoints - 2) : -0.0f;
    if (j + 1 == kOutputs && has_last_point) sum = point(kPoints - 1);
    unrolled<kPairs>([&](auto p) __attribute__((always_inline)) {
      constexpr auto kFactor =
          static_cast<float>(evaluation_matrix(kPoints, kPoints)[2 * p][decltype(j)::value]);
      sum = by_parity[j % 2][p] * kFactor + sum;
    });
    emit(j, sum);
  });
}

template <int kPoints, int kOutputs, class Emit>
TAILFUSE_INLINE void from_points(const Transform& transform, const float* in, Emit emit) {
  combine_points<kPoints, kOutputs>(
      transform.has_last_point,
      [&](int i) __attribute__((always_inline)) { return Vec::load(in + i * transform.in_step); },
      emit);
}

template <int kPoints>
[[gnu::noinline]] void transform_plane(const Plane plane, const Transform transform) {
  for (Index row = 0; row < plane.outer.count; ++row) {
    float* out = plane.out + row * plane.outer.stride[0];
    const float* in = plane.in[0] + row * plane.outer.stride[1];
    for (Index left = plane.inner.count; left > 0; --left) {
      for (int lane = 0; lane < kCell; lane += kWidth)
        to_points<kPoints>(out + lane, transform.out_step, in + lane, transform.in_step);
      out += plane.inner.stride[0];
      in += plane.inner.stride[1];
    }
  }
}

template <int kPoints>
[[gnu::noinline]] void transform_patches(const PatchRows rows, const Transform transform) {
  for (Index line = 0; line < rows.lines.count; ++line) {
    float* out = rows.out + line * rows.lines.stride[0];
    const float* const in = rows.in + line * rows.lines.stride[1];
    for (Index row = 0; row < rows.count; ++row, out += kCell) {
      for (int lane = 0; lane < kCell; lane += kWidth)
        to_points<kPoints>(out + lane, transform.out_step, in + rows.starts[row] + lane,
                           transform.in_step);
    }
  }
}

template <int kPoints, int kOutputs>
[[gnu::noinline]] void transform_run(float* points, const Transform& shared) {
  const Transform transform = shared;
  for (float* const end = points + transform.in_step; points != end; points += kWidth) {
    Vec y[kOutputs];
    from_points<kPoints, kOutputs>(transform, points, [&](int j, Vec sum) { y[j] = sum; });
    TAILFUSE_UNROLL
    for (int j = 0; j < kOutputs; ++j) y[j].store(points + j * transform.in_step);
  }
}

// Calls body(line, patch, in, out, bias) for each vector of each patch that the tile has a part of.
template <class Body>
TAILFUSE_INLINE void for_each_patch(const Scatter& scatter, Index line_step, Body body) {
  const Patch* const end = scatter.patches + scatter.count;
  for (const Line* line = scatter.lines; line != scatter.lines + scatter.line_count;
       line += line_step) {
    const float* in = scatter.in + line->in;
    const std::uint64_t bits = line->bits;
    for (Index slab = 0; slab < scatter.slabs; ++slab) {
      const Index start = scatter.start + line->start + slab * scatter.per_slab;
      Vec bias[kVecsPerCell];
      load_panel(bias, scatter.bias + slab * kCell, 0);
      for (const Patch* patch = scatter.patches; patch != end; ++patch, in += kCell) {
        if ((patch->skipped & bits) != 0) continue;
        for (Index v = 0; v < kVecsPerCell; ++v)
          body(line, patch->skipped, in + v * kWidth, start + patch->start + v * kWidth, bias[v]);
      }
    }
  }
}

TAILFUSE_INLINE bool skips(std::uint64_t skipped, const Transform& transform, int output) {
  return (skipped >> (transform.bit + output * transform.bit_step) & 1) != 0;
}

// A patch's outputs along the transform's axis.
template <int kOutputs>
TAILFUSE_INLINE void store_outputs(const Scatter& scatter, const Transform& transform,
                                   std::uint64_t skipped, Index start, Vec bias,
                                   Vec (&y)[kOutputs]) {
  TAILFUSE_UNROLL
  for (Vec& each : y) each = each + bias;
  clamp_sums(scatter.clamp, y);
  if (__builtin_expect(skipped == 0, 1)) {
    TAILFUSE_UNROLL
    for (int j = 0; j < kOutputs; ++j) y[j].store(scatter.tile + start + j * transform.out_step);
    return;
  }
  TAILFUSE_UNROLL
  for (int j = 0; j < kOutputs; ++j) {
    if (!skips(skipped, transform, j)) y[j].store(scatter.tile + (start + j * transform.out_step));
  }
}

template <int kPoints, int kOutputs>
[[gnu::noinline]] void scatter_patches(const Scatter& shared, const Transform& given) {
  const Scatter scatter = shared;
  const Transform transform = given;
  for_each_patch(scatter, 1,
                 [&](const Line*, std::uint64_t skipped, const float* in, Index start, Vec bias)
                     __attribute__((always_inline)) {
                       Vec y[kOutputs];
                       from_points<kPoints, kOutputs>(transform, in,
                                                      [&](int j, Vec sum) { y[j] = sum; });
                       store_outputs(scatter, transform, skipped, start, bias, y);
                     });
}

// The screen lets no NaN come here. Adding the bias after the pool gives the same bits as before.
template <int kPoints, int kOutputs, int kWindow>
[[gnu::noinline]] void pool_patches(const Scatter& shared, const Transform& given) {
  const Scatter scatter = shared;
  Transform transform = given;
  transform.has_last_point = true;
  for_each_patch(scatter, scatter.pooled_lines,
                 [&](const Line* line, std::uint64_t skipped, const float* in, Index start,
                     Vec bias) __attribute__((always_inline)) {
                   Vec most[kOutputs / kWindow];
                   TAILFUSE_UNROLL
                   for (Vec& each : most) each = -math::kInfinity;
                   for (Index i = 0; i < scatter.pooled_lines; ++i) {
                     Vec y[kOutputs];
                     from_points<kPoints, kOutputs>(
                         transform, in + (line[i].in - line->in), [&](int j, Vec sum) {
                           y[j] = j % kWindow == 0 ? sum : larger(sum, y[j - 1]);
                           if (j % kWindow == kWindow - 1)
                             most[j / kWindow] = larger(y[j], most[j / kWindow]);
                         });
                   }
                   TAILFUSE_UNROLL
                   for (int j = 0; j < kOutputs / kWindow; ++j) {
                     if (!skips(skipped, transform, j))
                       (most[j] + bias).store(scatter.tile + (start + j * transform.out_step));
                   }
                 });
}

inline void transform_taps(const TapTransform& task) {
  with_constant<3, kMostPoints>(task.points, [&](auto points) {
    with_constant<2, points - 1>(task.taps, [&](auto taps) { evaluate_taps<points, taps>(task); });
  });
}

inline void transform_input(const Plane& plane, const Transform& transform) {
  with_constant<3, kMostPoints>(transform.points,
                                [&](auto points) { transform_plane<points>(plane, transform); });
}

inline void transform_rows(const PatchRows& rows, const Transform& transform) {
  with_constant<3, kMostPoints>(transform.points,
                                [&](auto points) { transform_patches<points>(rows, transform); });
}

inline void transform_output(float* results, const Transform& transform) {
  with_sizes(transform, [&](auto points, auto outputs) {
    transform_run<points, outputs>(results, transform);
  });
}

inline void scatter_output(const Scatter& scatter, const Transform& transform) {
  with_sizes(transform, [&](auto points, auto outputs) {
    if (scatter.pooled_outputs == 1) return scatter_patches<points, outputs>(scatter, transform);
    with_constant<2, kMostPooled>(scatter.pooled_outputs, [&](auto window) {
      if constexpr (outputs % window == 0)
        pool_patches<points, outputs, window>(scatter, transform);
    });
  });
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
