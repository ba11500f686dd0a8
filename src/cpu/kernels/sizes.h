// The least and the largest magnitude in each channel, for the error budget's gauges.
#pragma once

#include "cpu/kernels/copy.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

// For each lane. NaN changes neither bound: no error matters where it reaches.
struct SizeBounds {
  TAILFUSE_INLINE void add(Vec x) {
    least = smaller(math::abs(x), least);
    most = larger(math::abs(x), most);
  }

  Vec least;
  Vec most;
};

// Each row lies within one channel.
inline void widen_along_rows(const Plane& plane, Index to_most) {
  const Index together = plane.outer.stride[0] == 0 ? plane.outer.count : 1;
  const bool is_dense = plane.inner.stride[1] == 1 && plane.inner.count >= kWidth;
  for (Index first = 0; first < plane.outer.count; first += together) {
    float& least = plane.out[first * plane.outer.stride[0]];
    float& most = (&least)[to_most];
    SizeBounds bounds{least, most};
    for (Index row = first; row < first + together; ++row) {
      const float* in = plane.in[0] + row * plane.outer.stride[1];
      if (is_dense) {
        for_each_piece(0, plane.inner.count, kWidth,
                       [&](Index i) { bounds.add(Vec::load(in + i)); });
      } else {
        for (Index i = 0; i < plane.inner.count; ++i) bounds.add(in[i * plane.inner.stride[1]]);
      }
    }
    for (int lane = 0; lane < (is_dense ? kWidth : 1); ++lane) {
      least = bounds.least.raw[lane] < least ? bounds.least.raw[lane] : least;
      most = bounds.most.raw[lane] > most ? bounds.most.raw[lane] : most;
    }
  }
}

// Each row runs through the same channels, which are neighbours and fill a vector.
inline void widen_across_rows(const Plane& plane, Index to_most) {
  constexpr Index kRowsAtOnce = 16;
  for (Index first = 0; first < plane.outer.count; first += kRowsAtOnce) {
    const Index end =
        first + kRowsAtOnce < plane.outer.count ? first + kRowsAtOnce : plane.outer.count;
    for_each_piece(0, plane.inner.count, kWidth, [&](Index i) {
      SizeBounds bounds{Vec::load(plane.out + i), Vec::load(plane.out + to_most + i)};
      for (Index row = first; row < end; ++row)
        bounds.add(Vec::load(plane.in[0] + row * plane.outer.stride[1] + i));
      bounds.least.store(plane.out + i);
      bounds.most.store(plane.out + to_most + i);
    });
  }
}

inline void widen_sizes(const Plane& plane, Index to_most) {
  if (plane.inner.stride[0] == 0) return widen_along_rows(plane, to_most);
  if (plane.inner.stride[1] == 1 && plane.inner.count >= kWidth)
    return widen_across_rows(plane, to_most);
  widen_along_rows({plane.out, plane.in, plane.inner, plane.outer}, to_most);
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
