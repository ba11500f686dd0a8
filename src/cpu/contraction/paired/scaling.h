// Prepares and screens the operands of paired products. Over each pass, a power of two brings each
// row of the input and each column of the weights to an RMS of about 1, since the two are added.
//
// A paired sum then errs as a plain one would with its weights shuffled. The screen passes operands
// for which that is much the same: no row may be dominated by one term, no column may ignore many,
// and the products that the corrections take out may not be large.
#pragma once

#include <cstddef>

#include "cpu/contraction/paired/kernels.h"
#include "cpu/kernels/copy.h"
#include "cpu/kernels/multiply.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

using namespace paired;

// Of the square of a row's sum of squares. One term with four fifths of that sum has this.
inline constexpr float kMostFourthPowers = 0.64f;
// For the square of a correction, and the sum of its terms' squares, over the variance of the sum.
inline constexpr float kMostCorrection = 6;

inline constexpr int kSignPeriod = 2 * kCell;

// A vector of constants, with value(lane) in each lane.
template <class Value>
TAILFUSE_INLINE Vec by_lane(Value value) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
    return Floats{static_cast<float>(value(kLane))...};
  }(std::make_integer_sequence<int, kWidth>{});
}

// Calls body(cell, lane, signs) for each vector of a row.
template <class Body>
TAILFUSE_INLINE void for_each_vector(Index terms, Body body) {
  const auto cell = [&](Index index, auto parity) __attribute__((always_inline)) {
    unrolled<kVecsPerCell>([&](auto v) __attribute__((always_inline)) {
      body(index, Index{v} * kWidth, by_lane([=](int lane) {
             return is_negated(kWidth, parity * kCell + v * kWidth + lane) ? -1 : 1;
           }));
    });
  };
  const Index cells = terms / kCell;
  for (Index index = 0; index + 1 < cells; index += 2) {
    cell(index, Constant<0>{});
    cell(index + 1, Constant<1>{});
  }
  if (cells % 2 == 1) cell(cells - 1, Constant<0>{});
}

// Of the values in each lane, and of the products of their pairs.
struct Moments {
  Vec squares = 0.0f;
  Vec fourth_powers = 0.0f;
  Vec products = 0.0f;
  Vec product_squares = 0.0f;
};

// Whether the fourth powers of values with this sum of squares neither overflow nor underflow.
template <class V>
TAILFUSE_INLINE auto is_measurable(V squares) {
  return (squares > 1e-15f) & (squares < 1e18f);
}

// The power of two that is nearest to the RMS.
TAILFUSE_INLINE Vec scale_for(Vec squares, Index terms) {
  return Vec::from_bits(to_bits(square_root(squares * (2 / static_cast<float>(terms)))) &
                        0x7F800000U);
}

TAILFUSE_INLINE Vec inverse_of(Vec scale) { return Vec::from_bits((254U << 23) - to_bits(scale)); }

// Not where a moment is NaN.
TAILFUSE_INLINE Mask has_small_products(Vec square, Vec squares, Index terms) {
  return square < squares * squares * (kMostCorrection / static_cast<float>(terms));
}

// For values that are not measurable. It writes them times their factors, over the scale that it
// returns. That is 0 for zeros, so that their products are exact.
[[gnu::noinline]] inline float rescale(float* values, Index stride, const float* factors,
                                       Index terms) {
  double squares = 0;
  bool are_zeros = true;
  for (Index k = 0; k < terms; ++k) {
    const double value = double{values[k * stride]} * factors[k];
    are_zeros = are_zeros && value == 0;
    if (__builtin_isfinite(value)) squares += value * value;
  }
  const int exponent =
      squares > 0 ? __builtin_ilogb(2 * squares / static_cast<double>(terms)) >> 1 : 0;
  const float scale = __builtin_ldexpf(1, exponent < -126 ? -126 : exponent > 126 ? 126 : exponent);
  for (Index k = 0; k < terms; ++k)
    values[k * stride] = static_cast<float>(double{values[k * stride]} * factors[k] / scale);
  return are_zeros ? 0 : scale;
}

TAILFUSE_INLINE bool are_zeros(const float* values, Index count) {
  Vec::Bits any{};
  for (Index k = 0; k < count; k += kWidth) any |= to_bits(Vec::load(values + k));
  unsigned all = 0;
  for (int lane = 0; lane < kWidth; ++lane) all |= any[lane];
  return all << 1 == 0;
}

TAILFUSE_INLINE void gather_row(float* to, const float* input, const RowPacking& task) {
  for (const TermRun* run = task.runs; run != task.runs + task.run_count; ++run) {
    float* const out = to + run->first;
    const float* const in = input + run->input;
    if (run->count >= kWidth) {
      for_each_piece(0, run->count, kWidth, [=](Index k) { Vec::load(in + k).store(out + k); });
    } else {
      for (Index k = 0; k < run->count; ++k) out[k] = in[k];
    }
  }
}

TAILFUSE_INLINE Vec swap_neighbours(Vec x) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
    return __builtin_shufflevector(x.raw, x.raw, (kLane ^ 1)...);
  }(std::make_integer_sequence<int, kWidth>{});
}

// Both lanes of a pair get its product.
TAILFUSE_INLINE Moments measure_row(const float* row, const float* factors, Index count) {
  Moments sums[2];
  const auto add = [&](Moments& sum, Index k) __attribute__((always_inline)) {
    const Vec x = Vec::load(row + k) * Vec::load(factors + k);
    const Vec square = x * x;
    const Vec product = x * swap_neighbours(x);
    sum = {sum.squares + square, square * square + sum.fourth_powers, sum.products + product,
           product * product + sum.product_squares};
  };
  Index k = 0;
  for (; k + Index{2} * kWidth <= count; k += Index{2} * kWidth) {
    add(sums[0], k);
    add(sums[1], k + kWidth);
  }
  if (k < count) add(sums[0], k);
  return {sums[0].squares + sums[1].squares, sums[0].fourth_powers + sums[1].fourth_powers,
          sums[0].products + sums[1].products, sums[0].product_squares + sums[1].product_squares};
}

// A lane for each row.
struct Verdicts {
  Vec squares;
  Vec corrections[2];
  Mask passes;
};

TAILFUSE_INLINE Verdicts screen_rows(const Moments (&each)[kWidth], const Mask (&paired)[2],
                                     Index terms) {
  const auto total = [&](auto part) __attribute__((always_inline)) {
    return lane_totals<kWidth>([&](int r) __attribute__((always_inline)) { return part(each[r]); },
                               0);
  };
  const Vec squares = total([](const Moments& m) { return m.squares; });
  const Vec corrections[2] = {
      total([&](const Moments& m) { return select(paired[0], m.products, 0.0f); }) * -0.5f,
      total([&](const Moments& m) { return select(paired[1], m.products, 0.0f); }) * -0.5f};
  const Vec largest =
      larger(larger(corrections[0] * corrections[0], corrections[1] * corrections[1]),
             total([](const Moments& m) { return m.product_squares; }) * 0.5f);
  const Mask passes = has_small_products(largest, squares, terms) &
                      (total([](const Moments& m) { return m.fourth_powers; }) <
                       squares * squares * kMostFourthPowers);
  return {squares, {corrections[0], corrections[1]}, passes};
}

// Moves the row's largest term to outlier i, and measures the rest, unless that is too faint.
[[gnu::noinline]] inline bool take_outlier(float* row, const float* factors, Index count,
                                           Moments& moments, Outliers& outliers, int i) {
  Vec most = 0.0f;
  Vec place = 0.0f;
  for (Index k = 0; k < count; k += kWidth) {
    const Vec size = math::abs(Vec::load(row + k) * Vec::load(factors + k));
    place = select(size > most, static_cast<float>(k), place);
    most = larger(size, most);
  }
  int lane = 0;
  for (int other = 1; other < kWidth; ++other)
    lane = most.raw[other] > most.raw[lane] ? other : lane;
  const int term = static_cast<int>(place.raw[lane]) + lane;
  const float value = row[term];
  row[term] *= 0x1p-40f;  // A zero would turn an infinite weight into NaN.
  const Moments rest = measure_row(row, factors, count);
  // With a margin, as the screen adds the lanes in another order.
  if (!is_measurable(lane_totals<kWidth>([&](int) { return rest.squares; }, 0).raw[0] / 2)) {
    row[term] = value;
    return false;
  }
  moments = rest;
  outliers.values[i] = value * factors[term];
  outliers.places[i] = kHeadFloats + term * kCell;
  return true;
}

// Writes value(k) for each vector of a packed row.
template <class Value>
TAILFUSE_INLINE void write_row(float* to, Index count, Value value) {
  Index k = 0;
  for (; k + kCell <= count; k += kCell, to += Index{chunk_rows(kAccumulators)} * kCell) {
    TAILFUSE_UNROLL
    for (int lane = 0; lane < kCell; lane += kWidth) value(k + lane).store(to + lane);
  }
  for (; k < count; k += kWidth, to += kWidth) value(k).store(to);
}

// A vector's worth of rows at a time, so that their scales are worked out side by side.
inline void pack_rows(const PackedRows& packed, const RowPacking& shared) {
  const RowPacking task = shared;
  constexpr Index kRowsAhead = 4;
  constexpr Index kPitch = kMostTermsInPass + kCell;
  alignas(64) float staged[(kWidth + 1) * kPitch];
  const Index padded = (task.terms + kWidth - 1) & -kWidth;
  const bool is_whole = task.run_count == 1 && task.runs->count == padded;
  for (Index r = 0; !is_whole && r < kWidth && r < task.count; ++r)
    __builtin_memset(staged + r * kPitch, 0, padded * sizeof(float));
  Mask paired[2];
  for (int i = 0; i < 2 * kWidth; ++i)
    paired[i % 2][i / 2] = is_paired(kWidth, i % 2, i / 4) ? -1 : 0;

  for (Index done = 0; done < task.count; done += kWidth) {
    const Index count = task.count - done < kWidth ? task.count - done : kWidth;
    const float* rows[kWidth];
    for (int r = 0; r < count; ++r) {
      const float* const input = task.input + task.rows[done + r].input;
      rows[r] = is_whole ? input + task.runs->input : staged + r * kPitch;
      if (!is_whole) gather_row(staged + r * kPitch, input, task);
    }
    Moments each[kWidth];
    for (int r = 0; r < count; ++r) {
      // Rows are too short for the hardware's own prefetcher.
      if (const Index later = done + r + kRowsAhead; is_whole && later < task.count) {
        const float* const row = task.input + task.rows[later].input + task.runs->input;
        for (Index k = 0; k < padded; k += kCell) __builtin_prefetch(row + k, 0, 2);
      }
      each[r] = measure_row(rows[r], task.factors, padded);
    }
    Verdicts verdicts = screen_rows(each, paired, task.terms);
    Outliers outliers[kWidth];
    for (int i = 0; i < kMostOutliers && packed.outliers != nullptr; ++i) {
      bool has_changed = false;
      for (int r = 0; r < count; ++r) {
        if (verdicts.passes[r] != 0 || !is_measurable(verdicts.squares.raw[r])) continue;
        float* const own = staged + r * kPitch;
        if (rows[r] != own)
          __builtin_memcpy(own, std::exchange(rows[r], own), padded * sizeof(float));
        has_changed |= take_outlier(own, task.factors, padded, each[r], outliers[r], i);
      }
      if (!has_changed) break;
      verdicts = screen_rows(each, paired, task.terms);
    }
    const auto& [squares, corrections, passes] = verdicts;
    const Vec scale = scale_for(squares, task.terms);
    const Vec inverse = inverse_of(scale);
    const Index first = task.first + done;
    scale.store(packed.scales + first);
    select(passes, 0.0f, 1.0f).store(packed.failures + first);
    for (int v = 0; v < 2; ++v)
      (corrections[v] * inverse * inverse).store(packed.corrections[v] + first);

    for (int r = 0; r < count; ++r) {
      float* const to = packed.values + packed.starts[first + r];
      const float* const row = rows[r];
      if (packed.outliers != nullptr) {
        // In the other order, the copy would wait for the stores of the values.
        for (float& value : (packed.outliers[first + r] = outliers[r]).values)
          value = value == 0 ? 0 : value * inverse.raw[r];
      }
      if (is_measurable(squares.raw[r])) {
        const Vec factor = inverse.raw[r];
        write_row(to, padded, [&](Index k) {
          return Vec::load(row + k) * Vec::load(task.factors + k) * factor;
        });
        continue;
      }
      float* const own = staged + kWidth * kPitch;
      const bool is_blank = are_zeros(row, padded);
      __builtin_memcpy(own, row, padded * sizeof(float));
      packed.scales[first + r] = is_blank ? 0 : rescale(own, 1, task.factors, task.terms);
      packed.failures[first + r] = is_blank ? 0 : 1;
      packed.corrections[0][first + r] = packed.corrections[1][first + r] = 0;
      write_row(to, padded, [&](Index k) { return Vec::load(own + k); });
    }
  }
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
