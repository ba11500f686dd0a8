// The micro-kernel whose lanes hold neighbouring positions. It broadcasts the weights.
#pragma once

#include "cpu/contraction/direct/kernels.h"
#include "cpu/kernels/multiply.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

using namespace direct;

// Runs `chunks` chunks of `size` vectors each.
template <int kChannels, int kVecs>
void multiply_plane_chunks(const PlaneProduct& product, const Row* vectors, Index size,
                           Index chunks) {
  if constexpr (kVecs > 1) {
    if (size < kVecs)
      return multiply_plane_chunks<kChannels, kVecs - 1>(product, vectors, size, chunks);
  }
  for (; chunks > 0; --chunks, vectors += kVecs) {
    Vec sums[kChannels][kVecs];
    const auto each_sum = [&](auto body) __attribute__((always_inline)) {
      unrolled<kChannels * kVecs>([&](auto i) __attribute__((always_inline)) {
        body(sums[i / kVecs][i % kVecs], i / kVecs, i % kVecs);
      });
    };
    each_sum([](Vec& sum, int, int) __attribute__((always_inline)) { sum = 0.0f; });
    const float* inputs[kVecs];
    unrolled<kVecs>([&](auto v) __attribute__((always_inline)) {
      inputs[v] = product.input + vectors[v].input;
    });
    const float* const weights = product.weights;
    const PlaneTerm* const end = product.terms + product.term_count;
    for (const PlaneTerm* term = product.terms; term != end; ++term) {
      const Index at = term->input;
      const float* const own = weights + term->weights;
      // The fewer stay in registers while the others pass.
      if constexpr (kVecs < kChannels) {
        Vec x[kVecs];
        unrolled<kVecs>([&](auto v)
                            __attribute__((always_inline)) { x[v] = Vec::load(inputs[v] + at); });
        each_sum([&](Vec& sum, int c, int v)
                     __attribute__((always_inline)) { accumulate<true>(sum, x[v], own[c]); });
      } else {
        Vec w[kChannels];
        unrolled<kChannels>([&](auto c) __attribute__((always_inline)) { w[c] = own[c]; });
        unrolled<kVecs>([&](auto v) __attribute__((always_inline)) {
          const Vec x = Vec::load(inputs[v] + at);
          unrolled<kChannels>([&](auto c) __attribute__((always_inline)) {
            accumulate<true>(sums[c][v], x, w[c]);
          });
        });
      }
    }
    asm volatile("" : "+r"(vectors)::"memory");  // Or it works out every address beforehand.
    each_sum([&](Vec& sum, int c, int)
                 __attribute__((always_inline)) { sum = sum + product.bias[c]; });
    clamp_sums(product.clamp, each_sum);
    each_sum([&](Vec& sum, int c, int v) __attribute__((always_inline)) {
      sum.store(product.out + c * product.out_per_channel + vectors[v].out);
    });
  }
}

template <int kChannels = plane_channels(kCell, kAccumulators)>
void multiply_planes(const PlaneProduct& product) {
  if constexpr (kChannels > 1) {
    if (product.channels < kChannels)
      return multiply_planes<plane_channels(kChannels - 1, kAccumulators)>(product);
  }
  constexpr int kFit = kAccumulators / kChannels;
  constexpr int kVecs = kFit < kMostRows ? kFit : kMostRows;
  const Index chunks = (product.vector_count + kVecs - 1) / kVecs;
  const Index size = product.vector_count / chunks;
  const Index longer = product.vector_count % chunks;
  if (longer > 0)
    multiply_plane_chunks<kChannels, kVecs>(product, product.vectors, size + 1, longer);
  multiply_plane_chunks<kChannels, kVecs>(product, product.vectors + longer * (size + 1), size,
                                          chunks - longer);
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
