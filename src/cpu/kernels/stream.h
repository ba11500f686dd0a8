// Copies into a tensor too large for any cache. Streaming stores write whole lines without first
// reading them from memory.
#pragma once

#if defined(__AVX__)
#include <immintrin.h>
#endif

#include "cpu/kernels/copy.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

#if defined(__AVX__)

// The floats from `out` to the next start of a line.
TAILFUSE_INLINE Index floats_to_line(const float* out) {
  return static_cast<Index>(-reinterpret_cast<std::uintptr_t>(out) / sizeof(float) % kCell);
}

// Lines that the run fills only in part get ordinary stores.
TAILFUSE_INLINE void stream_run(float* out, const float* in, Index count) {
  Index i = 0;
  for (const Index head = floats_to_line(out); i < head && i < count; ++i) out[i] = in[i];
  for (; i + kCell <= count; i += kCell) {
    _mm256_stream_ps(out + i, _mm256_loadu_ps(in + i));
    _mm256_stream_ps(out + i + 8, _mm256_loadu_ps(in + i + 8));
  }
  for (; i < count; ++i) out[i] = in[i];
}

// Streams what storing a tile to a row-major tensor asks for: up to 16 long rows, transposed.
inline void copy_streaming(const Plane& plane) {
  constexpr Index kStretch = 256;
  constexpr Index kPitch = kStretch + kCell;
  const Index rows = plane.outer.count;
  const Index columns = plane.inner.count;
  const Index in_pitch = plane.inner.stride[1];
  const bool transposes = plane.inner.stride[0] == 1 && plane.outer.stride[1] == 1;
  if (!transposes || rows < 4 || rows > kCell || columns < kStretch) return copy(plane);

  // Each row has its own alignment. Stretches overlap by a line, so each can be cut on a boundary.
  alignas(64) float staged[kCell * kPitch];
  for (Index first = 0; first < columns - kCell; first += kStretch) {
    const bool last = columns - first <= kPitch;
    const Index size = last ? columns - first : kPitch;
    transpose({staged, kPitch, plane.in[0] + first * in_pitch, in_pitch, rows, size});
    for (Index row = 0; row < rows; ++row) {
      float* out = plane.out + row * plane.outer.stride[0] + first;
      const Index begin = first == 0 ? 0 : floats_to_line(out);
      const Index end = last ? size : kStretch + floats_to_line(out);
      stream_run(out + begin, staged + row * kPitch + begin, end - begin);
    }
  }
  _mm_sfence();
}

#else

inline void copy_streaming(const Plane& plane) { copy(plane); }

#endif

}  // namespace tailfuse::cpu::TAILFUSE_ISA
