// The micro-kernel for outputs that read few input channels, as those of depthwise convolutions do.
// Loading a vector for each multiply-add would halve the speed. So it keeps the sums of a strip of
// neighbouring outputs and the weights of some taps in registers, and loads each input once for
// all of them. Every sum takes its terms in the same order, wherever its strip starts.
#pragma once

#include "cpu/contraction/direct/kernels.h"
#include "cpu/kernels/multiply.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

using namespace direct;

enum class Lanes : std::uint8_t { channels, groups, positions };

// Each lane takes the one with this index among its four.
TAILFUSE_INLINE Vec within_fours(Vec x, Mask index) {
#if defined(__AVX512F__) && TAILFUSE_WIDTH == 16
  return _mm512_maskz_permutevar_ps(0xFFFF, x.raw, reinterpret_cast<__m512i>(index));
#elif defined(__AVX__) && TAILFUSE_WIDTH == 8
  return _mm256_permutevar_ps(x.raw, reinterpret_cast<__m256i>(index));
#else
  Vec y = x;
  for (int lane = 0; lane < kWidth; ++lane) y.raw[lane] = x.raw[(lane & -4) + (index[lane] & 3)];
  return y;
#endif
}

// Bit j is set for begin <= j < end.
TAILFUSE_INLINE unsigned bits_within(Index begin, Index end) {
  const auto below = [](Index count) {
    return count <= 0 ? 0U : count >= 32 ? ~0U : (1U << count) - 1;
  };
  return below(end) & ~below(begin);
}

// Adds so many taps. Input j is read only if bit j of `present` is set.
template <Lanes kLanes, int kStride, int kTaps>
TAILFUSE_INLINE void add_taps(Vec (&sums)[kSlideOutputs], const float* input, Index in_step,
                              const float* weights, Index weight_step, unsigned present,
                              Mask channel) {
  Vec w[kTaps];
  unrolled<kTaps>([&](auto k) __attribute__((always_inline)) {
    w[k] = kLanes == Lanes::positions ? Vec(*weights) : Vec::load(weights);
    weights += weight_step;
    asm("" : "+r"(weights));
  });
  asm volatile("" : "+r"(present));  // Or it keeps each bit in a register of its own, and spills.
  unrolled<(kSlideOutputs - 1) * kStride + kTaps>([&](auto j) __attribute__((always_inline)) {
    if (__builtin_expect((present >> j & 1) != 0, 1)) {
      Vec x = Vec::load(input);
      if constexpr (kLanes == Lanes::groups) x = within_fours(x, channel);
      unrolled<kTaps>([&](auto k) __attribute__((always_inline)) {
        constexpr int kFrom = decltype(j)::value - k;
        if constexpr (kFrom >= 0 && kFrom % kStride == 0 && kFrom / kStride < kSlideOutputs)
          accumulate<true>(sums[kFrom / kStride], x, w[k]);
      });
    }
    input += in_step;
    asm("" : "+r"(input));
  });
}

// With kTaps of 0, there may be any number.
template <Lanes kLanes, int kStride, int kTaps>
TAILFUSE_INLINE void multiply_strip(const Slide& task, Index first, Index count) {
  const Index start = task.first + first * kStride;
  const Index reach = (count - 1) * kStride + task.taps;
  const Index end = task.inputs - start < reach ? task.inputs - start : reach;
  const unsigned present = bits_within(-start, end);
  const Index in_step = task.in_step;
  const Index weight_step = task.weight_step;
  Mask group_starts{};
  for (int lane = 0; kLanes == Lanes::groups && lane < kWidth; ++lane)
    group_starts[lane] = lane & -task.group;

  for (int v = 0; v < task.vectors; ++v) {
    constexpr bool kShared = kLanes == Lanes::positions;
    const float* const input = task.input + start * in_step + Index{v} * kWidth;
    const float* const weights =
        task.weights + (kShared ? 0 : panel_offset(v, task.weights_per_slab));
    float* out = task.out + first * task.out_step + panel_offset(v, task.out_per_slab);
    // What the next strip reads first and writes. The hardware follows neither so many streams nor
    // such short ones.
    if (!kShared && v % kVecsPerCell == 0 && task.run_count > 0) {
      const float* newest = input + task.runs[task.run_count - 1].input + reach * in_step;
      const float* next = out + count * task.out_step;
      unrolled<kSlideOutputs * kStride>([&](auto j) __attribute__((always_inline)) {
        __builtin_prefetch(newest);
        if (j < kSlideOutputs) __builtin_prefetch(next, 1);
        newest += in_step;
        next += task.out_step;
        asm("" : "+r"(newest), "+r"(next));
      });
    }
    Vec sums[kSlideOutputs];
    unrolled<kSlideOutputs>([&](auto i) __attribute__((always_inline)) { sums[i] = 0.0f; });
    for (const SlideRun* run = task.runs; run != task.runs + task.run_count; ++run) {
      Index tap = 0;
      const auto add = [&]<int kCount>(Constant<kCount>) __attribute__((always_inline)) {
        add_taps<kLanes, kStride, kCount>(
            sums, input + run->input + tap * in_step, in_step,
            weights + run->weights + tap * weight_step, weight_step,
            kTaps > 0 ? present : bits_within(-start - tap, end - tap),
            group_starts + run->channel);
        tap += kCount;
      };
      if constexpr (kTaps > 0) {
        add(Constant<kTaps>{});
      } else {
        while (task.taps - tap >= 7) add(Constant<7>{});
        while (task.taps - tap >= 3) add(Constant<3>{});
        while (task.taps > tap) add(Constant<1>{});
      }
    }
    const Vec bias = kShared ? Vec(*task.bias) : Vec::load(task.bias + Index{v} * kWidth);
    unrolled<kSlideOutputs>([&](auto i)
                                __attribute__((always_inline)) { sums[i] = sums[i] + bias; });
    clamp_sums(task.clamp, sums);
    const Index out_step = task.out_step;
    unrolled<kSlideOutputs>([&](auto i) __attribute__((always_inline)) {
      if (__builtin_expect(i < count, 1)) sums[i].store(out);
      out += out_step;
      asm("" : "+r"(out));
    });
  }
}

template <Lanes kLanes, int kStride, int kTaps>
[[gnu::noinline]] void multiply_strips(const Slide& task) {
  for (Index first = 0; first < task.outputs; first += kSlideOutputs) {
    const Index left = task.outputs - first;
    multiply_strip<kLanes, kStride, kTaps>(task, first,
                                           left < kSlideOutputs ? left : kSlideOutputs);
  }
}

template <Lanes kLanes, int kTaps>
void slide_with(const Slide& task) {
  (task.stride == 1 ? multiply_strips<kLanes, 1, kTaps>
                    : multiply_strips<kLanes, kMostSlideStride, kTaps>)(task);
}

inline void slide_channels(const Slide& task) {
  if (task.group > 1) return slide_with<Lanes::groups, 3>(task);
  if (task.taps == 3) return slide_with<Lanes::channels, 3>(task);
  if (task.taps == 5) return slide_with<Lanes::channels, 5>(task);
  if (task.taps == 7) return slide_with<Lanes::channels, 7>(task);
  slide_with<Lanes::channels, 0>(task);
}

inline void slide_positions(const Slide& task) {
  if (task.taps == 3) return slide_with<Lanes::positions, 3>(task);
  if (task.taps == 5) return slide_with<Lanes::positions, 5>(task);
  slide_with<Lanes::positions, 0>(task);
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
