// The micro-kernel of paired products. Each row has two vectors of sums. For each pair of terms one
// of them takes (x0 + w1) * (x1 + w0), and the other x0 * w0 and x1 * w1, so both use the same
// broadcasts. They change roles with each pair, or the latency of the second would set the pace.
// With AVX2, the order of the instructions is the fastest of a search on Zen 3.
#pragma once

#include <cstddef>

#include "cpu/contraction/paired/kernels.h"
#include "cpu/kernels/multiply.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

using namespace paired;

inline constexpr int kChunkRows = chunk_rows(kAccumulators);

// On Zen 5, weights that are fetched as not to be kept leave the rows in the L2 cache. But so they
// may be gone before their last use, unless that is from L1.
TAILFUSE_INLINE void fetch_weights(const float* line, [[maybe_unused]] Index keeps) {
#if defined(__AVX512F__)
  // Around a branch that it can see, GCC moves the sums from register to register.
  asm volatile("test %1, %1\n jz 1f\n prefetcht0 (%0)\n jmp 2f\n 1: prefetchnta (%0)\n 2:"
               :
               : "r"(line), "r"(keeps)
               : "cc");
#else
  __builtin_prefetch(line, 0, 2);
#endif
}

using PairedSums = Vec[kChunkRows][2];

// Term kTerm of a cell.
template <int kRows, int kTerm>
TAILFUSE_INLINE void multiply_term(PairedSums& sums, const float* x,
                                   const float* const (&weights)[2]) {
  const Vec w[2] = {Vec::load(weights[0] + Index{kTerm} * kCell),
                    Vec::load(weights[1] + Index{kTerm} * kCell)};
  unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
    const Vec value = broadcast(x + r * kCell + kTerm);
    accumulate<true>(sums[r][0], value, w[0]);
    accumulate<true>(sums[r][1], value, w[1]);
  });
  asm volatile("" ::: "memory");  // Or later loads move up, and spill the sums.
}

TAILFUSE_INLINE void accumulate_pair(Vec& sum, Vec x0, Vec x1, const Vec (&w)[2]) {
#if defined(__AVX512F__)
  // Or GCC makes all additions first, and spills their results.
  Floats a;
  Floats b;
  asm volatile(
      "vaddps %[x0], %[w1], %[a]\n vaddps %[x1], %[w0], %[b]\n vfmadd231ps %[a], %[b], %[sum]"
      : [sum] "+v"(sum.raw), [a] "=&v"(a), [b] "=&v"(b)
      : [x0] "v"(x0.raw), [x1] "v"(x1.raw), [w0] "v"(w[0].raw), [w1] "v"(w[1].raw));
#else
  sum = (x0 + w[1]) * (x1 + w[0]) + sum;
#endif
}

// That term and the next.
template <int kRows, int kTerm>
TAILFUSE_INLINE void multiply_pair(PairedSums& sums, const float* x,
                                   const float* const (&weights)[2]) {
  constexpr int kPaired = is_paired(kWidth, 1, kTerm / 2) ? 1 : 0;
  constexpr int kPlain = 1 - kPaired;
#if defined(__FMA__) && TAILFUSE_WIDTH == 8
  // This needs every register, and compilers spill some. Row 0 loads the weights as it goes.
  // clang-format off
#define TAILFUSE_WEIGHT(r, from, term, to) \
  ".if " #r " == 0\n vmovups 64 * (%c[k] + " #term ") + %c[" #from "](%[w]), %%ymm" #to "\n .endif\n"
#define TAILFUSE_ROW(r)                                        \
  ".if " #r " < %c[rows]\n"                                    \
  "vbroadcastss 64 * " #r " + 4 * %c[k](%[x]), %%ymm14\n"      \
  "vbroadcastss 64 * " #r " + 4 * %c[k] + 4(%[x]), %%ymm15\n"  \
  TAILFUSE_WEIGHT(r, plain, 0, 10)                             \
  "vfmadd231ps %%ymm14, %%ymm10, %[plain" #r "]\n"             \
  TAILFUSE_WEIGHT(r, paired, 1, 13)                            \
  "vaddps %%ymm14, %%ymm13, %%ymm14\n"                         \
  TAILFUSE_WEIGHT(r, plain, 1, 11)                             \
  "vfmadd231ps %%ymm15, %%ymm11, %[plain" #r "]\n"             \
  TAILFUSE_WEIGHT(r, paired, 0, 12)                            \
  "vaddps %%ymm15, %%ymm12, %%ymm15\n"                         \
  "vfmadd231ps %%ymm14, %%ymm15, %[paired" #r "]\n"            \
  ".endif\n"
#define TAILFUSE_SUMS(r) [plain##r] "+x"(sums[r][kPlain].raw), [paired##r] "+x"(sums[r][kPaired].raw)
  asm volatile(TAILFUSE_ROW(0) TAILFUSE_ROW(1) TAILFUSE_ROW(2) TAILFUSE_ROW(3) TAILFUSE_ROW(4)
               : TAILFUSE_SUMS(0), TAILFUSE_SUMS(1), TAILFUSE_SUMS(2), TAILFUSE_SUMS(3), TAILFUSE_SUMS(4)
               : [x] "r"(x), [w] "r"(weights[0]), [plain] "i"(32 * kPlain), [paired] "i"(32 * kPaired),
                 [k] "i"(kTerm), [rows] "i"(kRows)
               : "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "memory");
#undef TAILFUSE_WEIGHT
#undef TAILFUSE_ROW
#undef TAILFUSE_SUMS
  // clang-format on
#else
  Vec w[2][2];
  unrolled<4>([&](auto i) __attribute__((always_inline)) {
    w[i % 2][i / 2] = Vec::load(weights[i % 2] + Index{kTerm + i / 2} * kCell);
  });
  unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
    const Vec x0 = broadcast(x + r * kCell + kTerm);
    const Vec x1 = broadcast(x + r * kCell + kTerm + 1);
    if constexpr (is_paired(kWidth, kPlain, kTerm / 2)) {
      accumulate_pair(sums[r][kPlain], x0, x1, w[kPlain]);
    } else {
      accumulate<true>(sums[r][kPlain], x0, w[kPlain][0]);
      accumulate<true>(sums[r][kPlain], x1, w[kPlain][1]);
    }
    accumulate_pair(sums[r][kPaired], x0, x1, w[kPaired]);
  });
  asm volatile("" ::: "memory");
#endif
}

// The sums of the chunk that starts with row `first`, yet without the weights' corrections. The
// core can start little more than these instructions, so each one around them costs time.
template <int kRows, bool kPairs>
TAILFUSE_INLINE void sum_chunk(PairedSums& sums, const PairedProduct& product, Index first,
                               const float* ahead) {
  unrolled<2 * kChunkRows>([&](auto i) __attribute__((always_inline)) {
    sums[i / 2][i % 2] = kPairs && i < 2 * kRows
                             ? broadcast(product.input.corrections[i % 2] + first + i / 2)
                             : 0.0f;
  });
  const float* x = product.input.values + product.input.starts[first];
  const float* weights[2] = {product.heads[0] + kHeadFloats, product.heads[1] + kHeadFloats};
  const auto multiply = [&]<int kFirst, int kTerms>(Constant<kFirst>, Constant<kTerms>)
                            __attribute__((always_inline)) {
                              unrolled<kTerms / 2>([&](auto pair) __attribute__((always_inline)) {
                                if constexpr (kPairs) {
                                  multiply_pair<kRows, kFirst + 2 * pair>(sums, x, weights);
                                } else {
                                  multiply_term<kRows, 2 * pair>(sums, x, weights);
                                  multiply_term<kRows, 2 * pair + 1>(sums, x, weights);
                                }
                              });
                            };
  const auto advance = [&](Index terms, Index floats) __attribute__((always_inline)) {
    x += floats;
    weights[0] += terms * kCell;
    weights[1] = kWidth < kCell ? weights[0] + kWidth : weights[1] + terms * kCell;
    asm("" : "+r"(x), "+r"(weights[0]));
  };
  const auto multiply_few = [&]() __attribute__((always_inline)) {
    multiply(Constant<0>{}, Constant<kTermsAtOnce>{});
    advance(kTermsAtOnce, kTermsAtOnce);
  };
  const float* const end = weights[0] + product.terms * kCell;
  const float* const cells_end = weights[0] + (product.terms & -kCell) * kCell;
  const Index second = product.fetches.second;
  const Index per_cell = product.fetches.per_cell;
  const Index floats = product.fetches.floats;
  const Index per_line = product.fetches.per_line;
  const Index keeps = product.keeps_weights ? 1 : 0;
  for (; weights[0] != cells_end; ahead += per_cell) {
    const auto fetch = [&](const float* from) __attribute__((always_inline)) {
      Index line = 0;
      do fetch_weights(from + line, keeps);
      while (__builtin_expect((line += per_line) < floats, 0));
    };
    fetch(ahead);
    if constexpr (kPairs) {
      multiply(Constant<0>{}, Constant<kCell / 2>{});
      fetch(ahead + second);
      multiply(Constant<kCell / 2>{}, Constant<kCell / 2>{});
      advance(kCell, Index{kChunkRows} * kCell);
    } else {
      fetch(ahead + second);
      const float* const cell_end = x + kCell;
      do multiply_few();
      while (x != cell_end);
      x += Index{kChunkRows - 1} * kCell;
    }
  }
  if constexpr (kPairs && kWidth == kCell) {
    unrolled<kCell / kTermsAtOnce - 1>([&](auto i) __attribute__((always_inline)) {
      if (weights[0] + i * kTermsAtOnce * kCell < end)
        multiply(Constant<i * kTermsAtOnce>{}, Constant<kTermsAtOnce>{});
    });
  } else {
    while (weights[0] != end) multiply_few();
  }
}

template <int kRows>
TAILFUSE_INLINE void add_outliers(PairedSums& sums, const PairedProduct& product, Index first) {
  const Outliers* const rows = product.input.outliers + first;
  for (int i = 0; i < kMostOutliers; ++i) {
    unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
      const Vec value = broadcast(&rows[r].values[i]);
      const Index at = rows[r].places[i];
      accumulate<true>(sums[r][0], value, Vec::load(product.heads[0] + at));
      accumulate<true>(sums[r][1], value, Vec::load(product.heads[1] + at));
    });
  }
}

// Corrects the sums, undoes the scales and adds the bias.
template <int kRows, bool kPairs>
TAILFUSE_INLINE void unscale(PairedSums& sums, const PairedProduct& product, Index first) {
  const float* const scales = product.input.scales + first;
  Vec biases[2];
  unrolled<2>([&](auto v) __attribute__((always_inline)) {
    const float* const head = product.heads[v];
    const Vec scale = Vec::load(head + offsetof(PanelHead, scales) / sizeof(float));
    const Vec correction =
        kPairs ? Vec::load(head + offsetof(PanelHead, corrections) / sizeof(float)) : 0.0f;
    unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
      sums[r][v] = sums[r][v] * scale + correction;
    });
    biases[v] = Vec::load(product.biases[v]);
  });
  unrolled<2 * kRows>([&](auto i) __attribute__((always_inline)) {
    sums[i / 2][i % 2] = sums[i / 2][i % 2] * scales[i / 2] + biases[i % 2];
  });
}

template <int kRows, bool kPairs>
TAILFUSE_INLINE void multiply_paired_chunk(const PairedProduct& product, Index chunk, Index first) {
  const Index* outs = product.outs + first;
  const Index apart = kWidth < kCell ? kWidth : product.to_second;
  for (const float* const next : product.next_sums) {
    if (next == nullptr) break;
    unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
      __builtin_prefetch(next + outs[r], 0, 2);
      if (kWidth == kCell) __builtin_prefetch(next + outs[r] + apart, 0, 2);
    });
  }
  const Fetches& fetches = product.fetches;
  PairedSums sums;
  sum_chunk<kRows, kPairs>(
      sums, product, first,
      fetches.first + (chunk < fetches.chunks ? chunk : 0) * fetches.per_chunk);
  asm volatile("" : "+r"(outs)::"memory");  // Or it works out every address beforehand.
  if (__builtin_expect(product.has_outliers[chunk] != 0, 0))
    add_outliers<kRows>(sums, product, first);
  unscale<kRows, kPairs>(sums, product, first);
  // The second vector comes first, so that the first overwrites it where it is left out.
  const auto each_sum = [&](auto body) __attribute__((always_inline)) {
    unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
      const Index at = outs[r];
      body(sums[r][1], at + apart);
      body(sums[r][0], at);
    });
  };
  if (const float* const addend = product.addend)
    each_sum([&](Vec& sum, Index at)
                 __attribute__((always_inline)) { sum = sum + Vec::load(addend + at); });
  clamp_sums(product.clamp, each_sum);
  float* const out = product.out;
  each_sum([&](Vec& sum, Index at) __attribute__((always_inline)) { sum.store(out + at); });
}

// Runs `count` chunks of `size` rows each, from chunk number `chunk` and row `first` on.
template <int kRows = kChunkRows>
void multiply_paired_chunks(const PairedProduct& product, Index chunk, Index first, Index size,
                            Index count) {
  if constexpr (kRows > 1) {
    if (size < kRows) return multiply_paired_chunks<kRows - 1>(product, chunk, first, size, count);
  }
  for (const Index end = chunk + count; chunk < end; ++chunk, first += kRows) {
    if (__builtin_expect(product.pairs != nullptr && product.pairs[chunk] != 0, 1)) {
      multiply_paired_chunk<kRows, true>(product, chunk, first);
    } else {
      multiply_paired_chunk<kRows, false>(product, chunk, first);
    }
  }
}

inline void multiply_pairs(const PairedProduct& product) {
  const auto [chunks, rows, longer] = product.split;
  multiply_paired_chunks(product, 0, 0, rows, longer);
  if (longer < chunks)
    multiply_paired_chunks(product, longer, longer * rows, rows - 1, chunks - longer);
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
