// The direct method's main micro-kernel. Output channels lie in the lanes, and input values are
// broadcast, so a row may be any position of the tile. It keeps 3 rows of 16 channels in registers
// on the baseline, 6 of 16 with NEON and AVX2, and 6 of 64 with AVX-512.
#pragma once

#include "cpu/kernels/vec.h"
#include "math/pointwise.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

inline constexpr int kAccumulators = TAILFUSE_REGISTERS * 3 / 4;
inline constexpr int kPanelSlabs = kWidth == kCell ? 4 : 1;
inline constexpr int kMostRows = 8;  // Each row's pointer needs a general register.

// sum += x * w. Left to itself, GCC shuffles and spills the registers of an unrolled tile.
template <bool kUnrolled = kWidth == 8>
TAILFUSE_INLINE void accumulate(Vec& sum, Vec x, Vec w) {
#if defined(__AVX512F__) || (defined(__FMA__) && TAILFUSE_WIDTH == 8)
  if constexpr (kUnrolled) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(x.raw), "v"(w.raw));
    return;
  }
#endif
  sum = x * w + sum;
}

// What a term of a sum is. Here it is a float, and for dot products it is two bfloat16 numbers.
struct FloatTerms {
  TAILFUSE_INLINE static Vec spread(const float* term) { return *term; }
  template <bool kInOrder>
  TAILFUSE_INLINE static void add(Vec& sum, Vec x, Vec w) {
    accumulate<kInOrder>(sum, x, w);
  }
};

// Calls step(k) for the `count` terms of a sum, and advance(n) after each n of them; k counts from
// the latest advance. With narrow vectors the loop's own instructions are a sixth of all, which
// shows when the core's other hardware thread takes half the issue slots. So tall tiles unroll it.
template <int kSums, class Step, class Advance>
TAILFUSE_INLINE void for_each_term(const float*& input, Index count, Step step, Advance advance) {
  constexpr int kUnrolled = kWidth == 8 && kSums >= kAccumulators - 2 ? 4 : 1;
  const float* const end = input + count;
  const auto run = [&]<int kCount>(Constant<kCount>, const float* until)
                       __attribute__((always_inline)) {
                         while (input != until) {
                           unrolled<kCount>([&](auto k) __attribute__((always_inline)) {
                             step(k);
                             // Keeps the compiler from deriving more counters and addresses from
                             // this one.
                             if constexpr (k + 1 == kCount) input += kCount;
                             asm("" : "+r"(input));
                           });
                           advance(Index{kCount} * kCell);
                         }
                       };
  if constexpr (kUnrolled > 1) run(Constant<kUnrolled>{}, input + (count & -kUnrolled));
  run(Constant<1>{}, end);
}

constexpr Index panel_offset(int v, Index per_slab) {
  return v / kVecsPerCell * per_slab + Index{v % kVecsPerCell} * kWidth;
}

template <int kVecs>
TAILFUSE_INLINE void load_panel(Vec (&w)[kVecs], const float* weights, Index per_slab) {
  TAILFUSE_UNROLL
  for (int v = 0; v < kVecs; ++v) w[v] = Vec::load(weights + panel_offset(v, per_slab));
}

TAILFUSE_INLINE void fetch_some(Stretches& stretches) {
  for (int i = 0; i < stretches.each && stretches.next != stretches.end; ++i, ++stretches.next) {
    TAILFUSE_UNROLL
    for (Index line = 0; line < Stretches::kLines; ++line)
      __builtin_prefetch(*stretches.next + line * kCell, 0, 2);
  }
}

// each_sum(body) calls body(sum, ...) for each. NaN stays NaN.
template <class EachSum>
TAILFUSE_INLINE void clamp_sums(const Clamp& clamp, const EachSum& each_sum) {
  if (!clamp.applies) return;
  if (clamp.is_hardswish) {
    return each_sum([](Vec& sum, auto...) __attribute__((always_inline)) {
      if constexpr (TAILFUSE_REGISTERS > 16) {
        sum = math::ops::hardswish(sum);
      } else {  // Its four numbers do not fit beside the sums, so each is loaded where it is used.
        static constexpr float kNumbers[] = {3, 0, 6, 1.0f / 6};
        const float* numbers = kNumbers;
        asm volatile("" : "+r"(numbers)::"memory");
        sum = sum * (math::bounded(sum + numbers[0], numbers[1], numbers[2]) * numbers[3]);
      }
    });
  }
  const Vec low = clamp.low;
  each_sum([&](Vec& sum, auto...) __attribute__((always_inline)) { sum = larger(low, sum); });
  if (clamp.high == math::kInfinity) return;
  const Vec high = clamp.high;
  each_sum([&](Vec& sum, auto...) __attribute__((always_inline)) { sum = smaller(high, sum); });
}

template <int kCount>
TAILFUSE_INLINE void clamp_sums(const Clamp& clamp, Vec (&sums)[kCount]) {
  clamp_sums(clamp, [&](auto body) __attribute__((always_inline)) {
    unrolled<kCount>([&](auto i) __attribute__((always_inline)) { body(sums[i]); });
  });
}

// Adds the bias and the addend, and clamps. each_sum(body) calls body(sum, offset in `out`,
// vector).
template <class EachSum>
TAILFUSE_INLINE void finish_sums(const Product& product, const EachSum& each_sum) {
  // The bias comes last, so that a large one does not cost the sum its low bits.
  if (const float* const bias = product.bias) {
    each_sum([&](Vec& sum, Index, int v) __attribute__((always_inline)) {
      sum = sum + Vec::load(bias + Index{v} * kWidth);
    });
  }
  if (const float* const addend = product.addend) {
    each_sum([&](Vec& sum, Index at, int)
                 __attribute__((always_inline)) { sum = sum + Vec::load(addend + at); });
  }
  clamp_sums(product.clamp, each_sum);
}

// With kFetches, it prefetches a line from `ahead` on for each term, and returns where that ends.
template <class Terms, int kRows, int kVecs, bool kFetches>
TAILFUSE_INLINE const float* multiply_rows(const Product& product, const Row* rows,
                                           const float* ahead) {
  // GCC would broadcast all the rows' values first, and they may not fit beside the sums.
  constexpr bool kInOrder = kWidth == 8 || kRows * kVecs + kRows >= TAILFUSE_REGISTERS;
  Vec sums[kRows][kVecs];
  // The indices are constants from the start. After a loop that it unrolls late, GCC keeps the
  // sums in memory.
  const auto each_sum = [&](auto body) __attribute__((always_inline)) {
    unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
      const Index out = rows[r].out;
      unrolled<kVecs>([&](auto v) __attribute__((always_inline)) {
        body(sums[r][v], out + panel_offset(v, product.out_per_slab), v);
      });
    });
  };
  if (product.is_distant) {
    const float* const first = product.addend != nullptr ? product.addend : product.out;
    each_sum([&](Vec&, Index at, int v) __attribute__((always_inline)) {
      if (v % kVecsPerCell == 0) __builtin_prefetch(first + at);
    });
  }
  each_sum([](Vec& sum, Index, int) __attribute__((always_inline)) { sum = 0.0f; });
  Index starts[kRows];
  TAILFUSE_UNROLL
  for (int r = 0; r < kRows; ++r) starts[r] = rows[r].input;

  for (const TapRun* run = product.runs; run != product.runs + product.run_count; ++run) {
    const float* weights = product.weights + run->weights;
    const float* input = product.input + run->input;
    if (product.fetches_input && rows + Index{2} * kRows <= product.rows + product.row_count) {
      for (Index k = 0; k < run->taps * product.depth; k += kCell) {
        TAILFUSE_UNROLL
        for (int r = 0; r < kRows; ++r) __builtin_prefetch(input + rows[kRows + r].input + k, 0, 2);
      }
    }
    for_each_term<kRows * kVecs>(
        input, run->taps * product.depth,
        [&](auto k) __attribute__((always_inline)) {
          if constexpr (kFetches) __builtin_prefetch(ahead + k * kCell, 0, 2);
          Vec w[kVecs];
          load_panel(w, weights + k * kCell, product.weights_per_slab);
          TAILFUSE_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const Vec x = Terms::spread(input + starts[r] + k);
            TAILFUSE_UNROLL
            for (int v = 0; v < kVecs; ++v) Terms::template add<kInOrder>(sums[r][v], x, w[v]);
          }
        },
        [&](Index floats) __attribute__((always_inline)) {
          weights += floats;
          if constexpr (kFetches) ahead += floats;
        });
  }

  asm volatile("" : "+r"(rows));  // Or it works out every address beforehand, and spills them.
  finish_sums(product, each_sum);
  asm volatile("" : "+r"(rows));
  float* const out = product.out;
  each_sum([&](Vec& sum, Index at, int v) __attribute__((always_inline)) {
    sum.store(out + at);
    // Stale bits in the rest of the cell might be subnormal, which would slow the tail.
    for (int spare = v + 1; v + 1 == kVecs && spare % kVecsPerCell != 0; ++spare)
      Vec(0.0f).store(out + at + Index{spare - v} * kWidth);
  });
  return ahead;
}

// Runs `chunks` chunks of `size` rows each.
template <class Terms, int kRows, int kVecs>
void multiply_chunks(const Product& product, const Row* rows, Index size, Index chunks) {
  if constexpr (kRows > 1) {
    if (size < kRows) return multiply_chunks<Terms, kRows - 1, kVecs>(product, rows, size, chunks);
  }
  const Row* const end = rows + chunks * kRows;
  for (Upcoming* next = product.upcoming; next != nullptr && next->slabs > 0 && rows != end;
       rows += kRows) {
    const float* const ahead = next->slab + next->line * kCell;
    next->line += (multiply_rows<Terms, kRows, kVecs, true>(product, rows, ahead) - ahead) / kCell;
    if (next->line >= next->lines)
      *next = {next->slab + product.weights_per_slab, next->slabs - 1, next->lines};
  }
  for (; rows != end; rows += kRows)
    multiply_rows<Terms, kRows, kVecs, false>(product, rows, nullptr);
}

template <class Terms, int kVecs = kPanelSlabs * kVecsPerCell>
void multiply(const Product& product) {
  if constexpr (kVecs > 1) {
    if (product.channels <= (kVecs - 1) * kWidth) return multiply<Terms, kVecs - 1>(product);
  }
  constexpr int kFit = kAccumulators / kVecs;
  constexpr int kRows = kFit < kMostRows ? kFit : kMostRows;
  // Even chunks: 32 rows as 6+6+5+5+5+5 keep the FMA units busy, where a last chunk of 2 would not.
  const Index chunks = (product.row_count + kRows - 1) / kRows;
  const Index size = product.row_count / chunks;
  const Index longer = product.row_count % chunks;
  if (longer > 0) multiply_chunks<Terms, kRows, kVecs>(product, product.rows, size + 1, longer);
  multiply_chunks<Terms, kRows, kVecs>(product, product.rows + longer * (size + 1), size,
                                       chunks - longer);
}

inline double saturate(Index rounds) {
  volatile float opaque = 0.5f;
  const Vec factor = static_cast<float>(opaque);
  Vec sums[kAccumulators];
  TAILFUSE_UNROLL
  for (Vec& sum : sums) sum = static_cast<float>(opaque);
  for (Index i = 0; i < rounds; ++i) {
    TAILFUSE_UNROLL
    for (Vec& sum : sums) sum = sum * factor + factor;
  }
  Vec total = 0.0f;
  TAILFUSE_UNROLL
  for (const Vec& sum : sums) total = total + sum;
  for (int lane = 0; lane < kWidth; ++lane) opaque = total.raw[lane];
  return 2.0 * kWidth * kAccumulators * static_cast<double>(rounds);
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
