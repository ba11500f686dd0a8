// Copies into a tensor too large for any cache. Streaming stores write whole lines without first
// reading them from memory.
#pragma once

#include "cpu/kernels/copy.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

#if defined(__AVX__)

TAILFUSE_INLINE void stream_line(float* out, const float* in) {
  TAILFUSE_UNROLL
  for (int lane = 0; lane < kCell; lane += kWidth) stream(out + lane, Vec::load(in + lane));
}

// Lines that a row fills only in part get ordinary stores.
inline void move_or_stream_rows(const Plane& plane, const RowMove& task) {
  constexpr Index kLeastLanes = 256;
  const Index lanes = task.lanes;
  if (!task.streams || task.per_slab != kCell || lanes < kLeastLanes) return move_rows(plane, task);
  for (Index i = 0; i < plane.outer.count; ++i) {
    for (Index j = 0; j < plane.inner.count; ++j) {
      float* const out = plane.out + i * plane.outer.stride[0] + j * plane.inner.stride[0];
      const float* const in = plane.in[0] + i * plane.outer.stride[1] + j * plane.inner.stride[1];
      Index k = 0;
      for (const Index first = floats_to_line(out); k < first; ++k) out[k] = in[k];
      for (; k + kCell <= lanes; k += kCell) stream_line(out + k, in + k);
      for (; k < lanes; ++k) out[k] = in[k];
    }
  }
}

// Streams what storing a tile to a row-major tensor asks for: up to 16 long rows, transposed. Each
// row has its own alignment, so they pass through a ring. Its lines leave while later ones are
// made, which keeps memory busy. Lines that a row fills only in part get ordinary stores.
inline void copy_streaming(const Plane& plane) {
  constexpr Index kLeastColumns = 256;
  constexpr Index kStretch = 64;
  constexpr Index kRing = 4 * kStretch;
  constexpr Index kPitch = kRing + kCell;  // The first cell comes again after the last.
  const Index rows = plane.outer.count;
  const Index columns = plane.inner.count;
  const Index pitch = plane.outer.stride[0];
  const bool transposes =
      plane.inner.stride[0] == 1 && plane.outer.stride[1] == 1 && plane.inner.stride[1] == kCell;
  if (!transposes || rows > kCell || columns < kLeastColumns) return copy(plane);
  float* const out = plane.out;
  const float* const in = plane.in[0];
  for (Index row = 0; row < rows; ++row) {
    __builtin_prefetch(out + row * pitch, 1);
    __builtin_prefetch(out + row * pitch + columns - 1, 1);
  }

  alignas(64) float ring[kCell * kPitch];
  const Index whole = columns / kCell * kCell;
  Index staged = 0;
  for (Index first = 0; first < whole - kCell; first += kStretch) {
    // Well ahead, for a load that spans two recent stores has to wait for them.
    for (; staged < whole && staged < first + 3 * kStretch; staged += kCell) {
      float* to = ring + staged % kRing;
      for (Index j = 0; j < kCell; j += kWidth) {
        TAILFUSE_UNROLL
        for (Index i = 0; i < kCell; i += kSquareRows)
          transpose_square<kWidth, kSquareRows>(to + i * kPitch + j, kPitch,
                                                in + (staged + j) * kCell + i, kCell);
      }
      for (Index row = 0; to == ring && row < rows; ++row)
        __builtin_memcpy(ring + row * kPitch + kRing, ring + row * kPitch, kCell * sizeof(float));
    }
    const Index count = whole - kCell - first < kStretch ? whole - kCell - first : kStretch;
    for (Index row = 0; row < rows; ++row) {
      float* to = out + row * pitch + first;
      const Index intake = floats_to_line(to);
      const float* from = ring + row * kPitch + first % kRing + intake;
      for (Index i = 0; i < count; i += kCell) stream_line(to + intake + i, from + i);
    }
  }

  // The first 16 columns and the last 32 cover all that is left.
  for (const Index first : {Index{0}, columns - Index{2} * kCell}) {
    const Index count = first == 0 ? kCell : 2 * kCell;
    transpose({ring, kPitch, in + first * kCell, kCell, kCell, count});
    for (Index row = 0; row < rows; ++row) {
      float* to = out + row * pitch;
      const float* from = ring + row * kPitch;
      const Index intake = floats_to_line(to);
      Index i = first == 0 ? 0 : intake + whole - kCell;
      if (first > 0 && i + kCell <= columns) {
        stream_line(to + i, from + (i - first));
        i += kCell;
      }
      for (const Index end = first == 0 ? intake : columns; i < end; ++i) to[i] = from[i - first];
    }
  }
}

#else

inline void move_or_stream_rows(const Plane& plane, const RowMove& task) { move_rows(plane, task); }
inline void copy_streaming(const Plane& plane) { copy(plane); }

#endif

}  // namespace tailfuse::cpu::TAILFUSE_ISA
