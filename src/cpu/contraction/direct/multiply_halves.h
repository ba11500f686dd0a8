// The micro-kernel for output channels that would leave half of a 16-lane vector empty, or fill
// only one. A vector holds eight channels, each with two neighbouring terms in two neighbouring
// lanes, so one 64-bit broadcast serves both terms. The two lanes are added up at the end.
#pragma once

#include "cpu/contraction/direct/kernels.h"
#include "cpu/kernels/multiply.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

using namespace direct;

TAILFUSE_INLINE Vec broadcast_two(const float* from) {
  Floats lanes;
#if defined(__AVX512F__) && TAILFUSE_WIDTH == 16
  asm volatile("vpbroadcastq %1, %0"
               : "=v"(lanes)
               : "m"(*reinterpret_cast<const float (*)[2]>(from)));
#else
  for (int lane = 0; lane < kWidth; ++lane) lanes[lane] = from[lane % 2];
#endif
  return lanes;
}

// The sums of the pairs of lanes in `low`, and then of those in `high`.
TAILFUSE_INLINE Vec add_neighbours(Vec low, Vec high) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
    return __builtin_shufflevector(low.raw, high.raw, (2 * kLane)...) +
           __builtin_shufflevector(low.raw, high.raw, (2 * kLane + 1)...);
  }(std::make_integer_sequence<int, kWidth>{});
}

// Rows past `count` repeat the last, and are not stored.
template <int kRows, int kHalves, bool kGrouped>
TAILFUSE_INLINE void multiply_halved_rows(const Product& product, const Row* rows, Index count) {
  constexpr int kCells = (kHalves + 1) / 2;
  Vec sums[kRows][kHalves];
  Index starts[kRows];
  unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
    const Row& row = rows[r < count ? r : count - 1];
    starts[r] = row.input;
    unrolled<kHalves>([&](auto v) __attribute__((always_inline)) { sums[r][v] = 0.0f; });
    if (!product.is_distant) return;
    const float* const out = (product.addend != nullptr ? product.addend : product.out) + row.out;
    for (int c = 0; c < kCells; ++c) __builtin_prefetch(out + c * product.out_per_slab);
  });
  Mask is_first;
  for (int lane = 0; lane < kWidth; ++lane) is_first[lane] = lane % 2 - 1;
  const Index is_odd = product.depth % 2;

  for (const TapRun* run = product.runs; run != product.runs + product.run_count; ++run) {
    const float* weights = product.weights + (run->weights >> (1 - is_odd)) * kHalves;
    const float* input = product.input + run->input;
    const auto step = [&](auto keep, auto broadcast_terms) __attribute__((always_inline)) {
      asm("" : "+r"(input));  // Or the compiler keeps a pointer for each row, and spills them.
      Vec w[kHalves];
      unrolled<kHalves>([&](auto v) __attribute__((always_inline)) {
        w[v] = keep(Vec::load(weights + v * kWidth));
      });
      unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
        Vec x;
        unrolled<kHalves>([&](auto v) __attribute__((always_inline)) {
          if (kGrouped || v == 0) x = keep(broadcast_terms(input + v * product.depth + starts[r]));
          accumulate<true>(sums[r][v], x, w[v]);
        });
      });
    };
    const Index terms = run->taps * product.depth;
    for (const float* const end = input + (terms & -2); input != end; input += 2) {
      step([](Vec x) { return x; }, broadcast_two);
      weights += Index{kHalves} * kWidth << is_odd;
    }
    if (terms % 2 == 1) step([&](Vec x) { return select(is_first, x, 0.0f); }, broadcast);
  }

  asm volatile("" : "+r"(rows));  // Or it works out every address beforehand, and spills them.
  unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
    if (r >= count) return;
    Vec cells[kCells];
    const auto each_cell = [&](auto body) __attribute__((always_inline)) {
      unrolled<kCells>([&](auto c) __attribute__((always_inline)) {
        body(cells[c], rows[r].out + c * product.out_per_slab, c);
      });
    };
    each_cell([&](Vec& cell, Index, auto c) __attribute__((always_inline)) {
      cell = add_neighbours(sums[r][2 * c],
                            2 * c + 1 < kHalves ? sums[r][(2 * c + 1) % kHalves] : Vec(0.0f));
    });
    finish_sums(product, each_cell);
    each_cell([&](Vec& cell, Index at, int)
                  __attribute__((always_inline)) { cell.store(product.out + at); });
  });
}

// The last few rows take a smaller chunk.
template <int kHalves, bool kGrouped,
          int kRows = kHalves <= 3 ? kMostRows : kAccumulators / kHalves>
[[gnu::noinline]] void multiply_halves_by(const Product& shared, Index row = 0) {
  const Product product = shared;
  for (; product.row_count - row > (kRows > 2 ? kRows / 2 : 0); row += kRows) {
    multiply_halved_rows<kRows, kHalves, kGrouped>(product, product.rows + row,
                                                   product.row_count - row);
  }
  if constexpr (kRows > 2) {
    if (row < product.row_count) multiply_halves_by<kHalves, kGrouped, kRows / 2>(shared, row);
  }
}

// A template, so that it is compiled only where a vector is a cell.
template <int kLanes = kWidth>
void multiply_halves([[maybe_unused]] const Product& product, [[maybe_unused]] bool is_grouped) {
  if constexpr (kLanes == kCell) {
    constexpr int kHalf = kLanes / 2;
    if (product.channels <= kHalf) return multiply_halves_by<1, false>(product);
    if (is_grouped) return multiply_halves_by<2, true>(product);
    if (product.channels <= 2 * kHalf) return multiply_halves_by<2, false>(product);
    if (product.channels <= 3 * kHalf) return multiply_halves_by<3, false>(product);
    multiply_halves_by<kMostHalves, false>(product);
  }
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
