// The register-tiled micro-kernel under every contraction. Output channels lie in the lanes, and
// input values are broadcast, so a row may be any position of the tile.
#pragma once

#include "cpu/kernels/vec.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

inline constexpr int kAccumulators = TAILFUSE_REGISTERS * 3 / 4;
inline constexpr int kPanelBlocks = kWidth == kCell ? 4 : 1;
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

// With kDeep, it prefetches its sums and the next rows' input, which have left the near caches.
template <int kRows, int kVecs, bool kDeep>
TAILFUSE_INLINE void multiply_rows(const Product& product, const Row* rows) {
  const auto offset = [](int v, Index per_block) {
    return v / kVecsPerCell * per_block + Index{v % kVecsPerCell} * kWidth;
  };

  Vec sums[kRows][kVecs];
  Index starts[kRows];
  TAILFUSE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    starts[r] = rows[r].input;
    if constexpr (kDeep) {
      TAILFUSE_UNROLL
      for (int v = 0; v < kVecs; v += kVecsPerCell)
        __builtin_prefetch(product.out + rows[r].out + offset(v, product.out_per_block));
    }
    TAILFUSE_UNROLL
    for (int v = 0; v < kVecs; ++v) sums[r][v] = 0.0f;
  }

  for (const TapRun* run = product.runs; run != product.runs + product.run_count; ++run) {
    const float* weights = product.weights + run->weights;
    const float* input = product.input + run->input;
    const float* next_rows = input + starts[kRows - 1] + product.depth;
    for_each_term<kRows * kVecs>(
        input, run->taps * product.depth,
        [&](auto k) __attribute__((always_inline)) {
          if constexpr (kDeep && k % 2 == 0) __builtin_prefetch(next_rows + k * kRows);
          Vec w[kVecs];
          TAILFUSE_UNROLL
          for (int v = 0; v < kVecs; ++v)
            w[v] = Vec::load(weights + k * kCell + offset(v, product.weights_per_block));
          TAILFUSE_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const Vec x = (input + starts[r])[k];
            TAILFUSE_UNROLL
            for (int v = 0; v < kVecs; ++v) accumulate(sums[r][v], x, w[v]);
          }
        },
        [&](Index floats) __attribute__((always_inline)) {
          weights += floats;
          next_rows += floats / kCell * kRows;
        });
  }

  // The bias comes last, so that a large one does not cost the sum its low bits.
  const float* const bias = product.bias;
  float* const tile = product.out;
  const Index out_per_block = product.out_per_block;
  constexpr int kVecsInWholeCells = (kVecs + kVecsPerCell - 1) / kVecsPerCell * kVecsPerCell;
  TAILFUSE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    float* out = tile + rows[r].out;
    const float* addend = bias != nullptr ? bias : out;
    const Index addend_per_block = bias != nullptr ? kCell : out_per_block;
    TAILFUSE_UNROLL
    for (int v = 0; v < kVecs; ++v) {
      (sums[r][v] + Vec::load(addend + offset(v, addend_per_block)))
          .store(out + offset(v, out_per_block));
    }
    // Stale bits in the rest of the cell might be subnormal, which would slow the tail.
    TAILFUSE_UNROLL
    for (int v = kVecs; v < kVecsInWholeCells; ++v) Vec(0.0f).store(out + offset(v, out_per_block));
  }
}

// Runs `chunks` chunks of `size` rows each.
template <int kRows, int kVecs>
void multiply_chunks(const Product& product, const Row* rows, Index size, Index chunks) {
  if constexpr (kRows > 1) {
    if (size < kRows) return multiply_chunks<kRows - 1, kVecs>(product, rows, size, chunks);
  }
  if (product.next_weights == nullptr) {
    for (Index i = 0; i < chunks; ++i)
      multiply_rows<kRows, kVecs, false>(product, rows + i * kRows);
    return;
  }
  const Index lines = (product.depth * kRows + product.row_count - 1) / product.row_count;
  Index line = (rows - product.rows) / kRows * lines;
  for (Index i = 0; i < chunks; ++i) {
    for (const Index end = line + lines; line < end && line < product.depth; ++line) {
      for (int block = 0; block * kVecsPerCell < kVecs; ++block) {
        __builtin_prefetch(product.next_weights + block * product.weights_per_block + line * kCell,
                           0, 2);
      }
    }
    multiply_rows<kRows, kVecs, true>(product, rows + i * kRows);
  }
}

template <int kVecs = kPanelBlocks * kVecsPerCell>
void multiply(const Product& product) {
  if constexpr (kVecs > 1) {
    if (product.channels <= (kVecs - 1) * kWidth) return multiply<kVecs - 1>(product);
  }
  constexpr int kFit = kAccumulators / kVecs;
  constexpr int kRows = kFit < kMostRows ? kFit : kMostRows;
  // Even chunks: 32 rows as 6+6+5+5+5+5 keep the FMA units busy, where a last chunk of 2 would not.
  const Index chunks = (product.row_count + kRows - 1) / kRows;
  const Index size = product.row_count / chunks;
  const Index longer = product.row_count % chunks;
  if (longer > 0) multiply_chunks<kRows, kVecs>(product, product.rows, size + 1, longer);
  multiply_chunks<kRows, kVecs>(product, product.rows + longer * (size + 1), size, chunks - longer);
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
