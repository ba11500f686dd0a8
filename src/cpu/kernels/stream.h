// Copies into a tensor too large for any cache. Streaming stores write whole lines without first
// reading them from memory.
#pragma once

#include "cpu/kernels/copy.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

template <class T>
inline constexpr Index kLine = 64 / sizeof(T);  // In elements.

template <class T>
TAILFUSE_INLINE Index elements_to_line(const T* at) {
  return static_cast<Index>(-reinterpret_cast<std::uintptr_t>(at) / sizeof(T) % kLine<T>);
}

template <class T>
TAILFUSE_INLINE void stream_line(T* out, const T* in) {
  TAILFUSE_UNROLL
  for (int lane = 0; lane < kCell; lane += kWidth)
    stream(reinterpret_cast<float*>(out) + lane,
           Vec::load(reinterpret_cast<const float*>(in) + lane));
}

template <class To>
  requires(sizeof(To) == 2)
TAILFUSE_INLINE void stream_line(To* out, const float* in) {
  using Pair = typename Run<2 * kWidth>::Short;
  TAILFUSE_UNROLL
  for (Index lane = 0; lane < kLine<To>; lane += Index{2} * kWidth) {
    const auto low = narrowed(load_raw<Floats>(in + lane), out);
    const auto high = narrowed(load_raw<Floats>(in + lane + kWidth), out);
    [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
      const Pair both = __builtin_shufflevector(low, high, kLane...);
      stream(reinterpret_cast<float*>(out + lane), reinterpret_cast<Floats>(both));
    }(std::make_integer_sequence<int, 2 * kWidth>{});
  }
}

// Lines that a row fills only in part get ordinary stores.
template <class To>
void stream_rows(const PlaneOf<To, float>& plane, Index lanes) {
  for (Index i = 0; i < plane.outer.count; ++i) {
    for (Index j = 0; j < plane.inner.count; ++j) {
      To* const out = plane.out + i * plane.outer.stride[0] + j * plane.inner.stride[0];
      const float* const in = plane.in[0] + i * plane.outer.stride[1] + j * plane.inner.stride[1];
      Index k = 0;
      for (const Index first = elements_to_line(out); k < first; ++k) move_run<1>(out + k, in + k);
      for (; k + kLine<To> <= lanes; k += kLine<To>) stream_line(out + k, in + k);
      for (; k < lanes; ++k) move_run<1>(out + k, in + k);
    }
  }
}

// Streams what storing a tile to a row-major tensor asks for: up to 16 long rows, transposed. Each
// row has its own alignment, so they pass through a ring. Its lines leave while later ones are
// made, which keeps memory busy. Lines that a row fills only in part get ordinary stores.
template <class To>
void stream_transposed(const PlaneOf<To, float>& plane) {
  constexpr Index kEach = kLine<To>;
  constexpr Index kStretch = 64;
  constexpr Index kRing = 4 * kStretch;
  constexpr Index kPitch = kRing + kEach;  // The first line comes again after the last.
  const Index rows = plane.outer.count;
  const Index columns = plane.inner.count;
  const Index pitch = plane.outer.stride[0];
  To* const out = plane.out;
  const float* const in = plane.in[0];
  for (Index row = 0; row < rows; ++row) {
    __builtin_prefetch(out + row * pitch, 1);
    __builtin_prefetch(out + row * pitch + columns - 1, 1);
  }

  alignas(64) To ring[kCell * kPitch];
  const Index whole = columns / kEach * kEach;
  Index staged = 0;
  for (Index first = 0; first < whole - kEach; first += kStretch) {
    // Well ahead, for a load that spans two recent stores has to wait for them.
    for (; staged < whole && staged < first + 3 * kStretch; staged += kEach) {
      To* to = ring + staged % kRing;
      for (Index j = 0; j < kEach; j += kWidth) {
        TAILFUSE_UNROLL
        for (Index i = 0; i < kCell; i += kSquareRows)
          transpose_square<kWidth, kSquareRows>(to + i * kPitch + j, kPitch,
                                                in + (staged + j) * kCell + i, kCell);
      }
      for (Index row = 0; to == ring && row < rows; ++row)
        __builtin_memcpy(ring + row * kPitch + kRing, ring + row * kPitch, kEach * sizeof(To));
    }
    const Index count = whole - kEach - first < kStretch ? whole - kEach - first : kStretch;
    for (Index row = 0; row < rows; ++row) {
      To* to = out + row * pitch + first;
      const Index intake = elements_to_line(to);
      const To* from = ring + row * kPitch + first % kRing + intake;
      for (Index i = 0; i < count; i += kEach) stream_line(to + intake + i, from + i);
    }
  }

  // The columns of the first line and of the last two cover all that is left.
  for (const Index first : {Index{0}, columns - 2 * kEach}) {
    const Index count = first == 0 ? kEach : 2 * kEach;
    transpose(Transposition<To, float>{ring, kPitch, in + first * kCell, kCell, kCell, count});
    for (Index row = 0; row < rows; ++row) {
      To* to = out + row * pitch;
      const To* from = ring + row * kPitch;
      const Index intake = elements_to_line(to);
      Index i = first == 0 ? 0 : intake + whole - kEach;
      if (first > 0 && i + kEach <= columns) {
        stream_line(to + i, from + (i - first));
        i += kEach;
      }
      for (const Index end = first == 0 ? intake : columns; i < end; ++i) to[i] = from[i - first];
    }
  }
}

// The same where a vector is a line and all rows are whole lines, which needs no ring.
inline void stream_squares(const Plane plane) {
  for (Index first = 0; first < plane.inner.count; first += kCell) {
    transpose_square<kWidth, kSquareRows>(
        plane.out + first, plane.outer.stride[0], plane.in[0] + first * kCell, kCell,
        [](float* to, Floats row) __attribute__((always_inline)) { stream(to, row); });
  }
}

#if defined(__AVX__)
template <class From>
inline constexpr bool kMayStream = std::is_same_v<From, float>;
#else
template <class From>
inline constexpr bool kMayStream = false;
#endif

inline constexpr Index kLeastStreamed = 256;  // Elements of a row.

template <class To, class From>
void move_or_stream_rows(const PlaneOf<To, From>& plane, const RowMove& task) {
  if constexpr (kMayStream<From>) {
    if (task.streams && task.per_slab == kCell && task.lanes >= kLeastStreamed)
      return stream_rows(plane, task.lanes);
  }
  move_rows(plane, task);
}

template <class To, class From>
void copy_streaming(const PlaneOf<To, From>& plane) {
  if constexpr (kMayStream<From>) {
    const bool transposes =
        plane.inner.stride[0] == 1 && plane.outer.stride[1] == 1 && plane.inner.stride[1] == kCell;
    if constexpr (kWidth == kCell && std::is_same_v<To, float>) {
      if (transposes && plane.outer.count == kCell && elements_to_line(plane.out) == 0 &&
          (plane.outer.stride[0] | plane.inner.count) % kCell == 0)
        return stream_squares(plane);
    }
    if (transposes && plane.outer.count <= kCell && plane.inner.count >= kLeastStreamed)
      return stream_transposed(plane);
  }
  copy(plane);
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
