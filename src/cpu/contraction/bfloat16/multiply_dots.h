// The micro-kernels for AVX512-BF16. They take its instructions as a parameter, so that the tests
// can put a model in their place:
//   dot(sum, x, w)       adds both products of each lane's couples
//   rounded(low, high)   the couples of two vectors of floats
#pragma once

#include "cpu/contraction/bfloat16/kernels.h"
#include "cpu/kernels/multiply_strips.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

static_assert(kWidth == kCell);

using bfloat16::kLineTerms, bfloat16::kPanelRows;

inline constexpr int kDotChunk = 6;

// Without any arithmetic, which could change the bits of a couple.
TAILFUSE_INLINE Vec spread_couple(const void* from) {
  std::uint32_t couple = 0;
  __builtin_memcpy(&couple, from, sizeof couple);
  return Vec::from_bits(Vec::Bits{} + couple);
}

template <class Instructions>
struct CoupleTerms {
  TAILFUSE_INLINE static Vec spread(const float* term) { return spread_couple(term); }
  template <bool>
  TAILFUSE_INLINE static void add(Vec& sum, Vec x, Vec w) {
    Instructions::dot(sum, x, w);
  }
};

// It broadcasts the weights from where they lie, and has rows of the input in its lanes.
template <class Instructions, int kVecs = kPanelRows / kCell>
void multiply_rows_in_lanes(const bfloat16::RowProduct& product) {
  if constexpr (kVecs > 1) {
    if (product.lanes < std::int64_t{kVecs} * kCell)
      return multiply_rows_in_lanes<Instructions, kVecs - 1>(product);
  }
  constexpr int kParts = kVecs == 1 ? 2 : 1;  // Of each sum, so that enough are under way.
  Vec sums[kDotChunk][kVecs * kParts];
  const Bfloat16* rows[kDotChunk];
  unrolled<kDotChunk>([&](auto r) __attribute__((always_inline)) {
    rows[r] = product.weights + r * product.pitch;
    unrolled<kVecs * kParts>([&](auto v) __attribute__((always_inline)) { sums[r][v] = 0.0f; });
  });
  const float* panel = product.panel;
  const char* ahead = static_cast<const char*>(product.ahead);
  const Index ahead_pitch = product.ahead_pitch;
  for (Index left = product.depth; left > 0; left -= kLineTerms) {
    const char* line = ahead;
    unrolled<kCell>([&](auto k) __attribute__((always_inline)) {
      if constexpr (k % 2 == 0 && k / 2 < kDotChunk) {
        __builtin_prefetch(line, 0, 2);
        line += ahead_pitch;
      }
      Vec x[kVecs];
      unrolled<kVecs>([&](auto v) __attribute__((always_inline)) {
        x[v] = Vec::load(panel + (k * kVecs + v) * kCell);
      });
      unrolled<kDotChunk>([&](auto r) __attribute__((always_inline)) {
        const Vec w = spread_couple(rows[r] + 2 * k);
        unrolled<kVecs>([&](auto v) __attribute__((always_inline)) {
          Instructions::dot(sums[r][v + k % kParts], x[v], w);
        });
      });
      asm volatile("" : "+r"(panel)::"memory");  // Or later loads move up, and spill the sums.
    });
    panel += Index{kCell} * kVecs * kCell;
    ahead += product.ahead_per_line;
    TAILFUSE_UNROLL
    for (const Bfloat16*& row : rows) {
      row += kLineTerms;
      asm("" : "+r"(row));
    }
  }
  float* const out = product.out;
  unrolled<kDotChunk * kVecs>([&](auto i) __attribute__((always_inline)) {
    const Vec* const row = sums[i / kVecs];
    (kParts > 1 ? row[0] + row[kParts - 1] : row[i % kVecs])
        .store(out + i / kVecs * kPanelRows + i % kVecs * kCell);
  });
}

template <class Instructions>
void round_rows(const bfloat16::Rounding& shared) {
  const bfloat16::Rounding task = shared;
  const Index whole = task.count / kLineTerms * kLineTerms;
  for (Index row = 0; row < task.rows; ++row) {
    const float* const in = task.in + row * task.in_pitch;
    float* const out = task.out + row * task.out_pitch;
    for (Index i = 0; i < whole; i += kLineTerms)
      Instructions::rounded(Vec::load(in + i), Vec::load(in + i + kCell)).store(out + i / 2);
    if (const Index rest = task.count - whole; rest > 0) {
      Instructions::rounded(load_first(in + whole, rest),
                            load_first(in + whole + kCell, rest - kCell))
          .store(out + whole / 2);
    }
  }
}

template <class Instructions>
void couple_cells(float* out, const float* in, Index count) {
  for (Index i = 0; i < count; i += 2, out += kCell) {
    const Floats a = Vec::load(in + i * kCell).raw;
    const Floats b = i + 1 < count ? Vec::load(in + (i + 1) * kCell).raw : Floats{};
    [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
      Instructions::rounded(
          __builtin_shufflevector(a, b, (kLane / 2 + kLane % 2 * kCell)...),
          __builtin_shufflevector(a, b, (kCell / 2 + kLane / 2 + kLane % 2 * kCell)...))
          .store(out);
    }(std::make_integer_sequence<int, kCell>{});
  }
}

template <class Instructions>
inline constexpr Bfloat16Unit kDotUnit = {.name = "bfloat16 dot products",
                                          .is_granted = [] { return true; },
                                          .multiply = multiply_or_slide<CoupleTerms<Instructions>>,
                                          .multiply_rows = multiply_rows_in_lanes<Instructions>,
                                          .chunk = kDotChunk,
                                          .round_rows = round_rows<Instructions>,
                                          .couple_cells = couple_cells<Instructions>};

}  // namespace tailfuse::cpu::TAILFUSE_ISA
