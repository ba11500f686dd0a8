// Small helpers for all kernels.
#pragma once

#include "cuda/kernels/formats.h"

namespace tailfuse::cuda {

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

template <class T>
TAILFUSE_INLINE constexpr T least(T x, T y) {
  return x < y ? x : y;
}

template <class T>
TAILFUSE_INLINE constexpr T most(T x, T y) {
  return x < y ? y : x;
}

TAILFUSE_INLINE constexpr Long blocks_of(Long count, Long block) {
  return (count + block - 1) / block;
}

TAILFUSE_INLINE int lane_index() { return ptx::thread_index() & (kWarp - 1); }

// The same in all lanes, and known by the compiler to be so.
TAILFUSE_INLINE int warp_index() { return ptx::shuffle(ptx::thread_index() / kWarp, 0); }

TAILFUSE_INLINE Long grid_thread() {
  return Long{ptx::block_index()} * kPlainBlock + ptx::thread_index();
}

TAILFUSE_INLINE Long grid_threads() { return Long{ptx::block_count()} * kPlainBlock; }

TAILFUSE_INLINE bool is_shut(const Arguments& args) {
  return args.gate != nullptr && ptx::load(args.gate) == 0;
}

template <class T = float>
TAILFUSE_INLINE T* slot(const Arguments& args, int index) {
  return static_cast<T*>(args.slots[index]);
}

template <View kView>
TAILFUSE_INLINE auto* address(const Arguments& args, Long n, Long c, Long d, Long h, Long w) {
  constexpr Format kFormat = kView.format;
  return slot<Stored<kFormat>>(args, kView.slot) +
         (n * kView.stride.n + c * kView.stride.c + d * kView.stride.d + h * kView.stride.h +
          w * kView.stride.w);
}

template <Slide kSlide>
TAILFUSE_INLINE Long source(Long out, Long tap) {
  constexpr Slide slide = kSlide;
  return slide.source(out, tap);
}

}  // namespace tailfuse::cuda
