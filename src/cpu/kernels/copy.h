// Strided copies: packing, and moving tiles in and out of memory. One side may have 16 bits.
#pragma once

#include "cpu/kernels/convert.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

// Four floats from each of kCount / 4 places, side by side.
template <int kCount, class From>
TAILFUSE_INLINE typename Run<kCount>::Raw load_quads(const From* from, Index stride) {
  if constexpr (kCount == 4) {
    return load_raw<Run<4>::Raw>(from);
  } else {
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
      return __builtin_shufflevector(load_quads<kCount / 2>(from, stride),
                                     load_quads<kCount / 2>(from + kCount / 8 * stride, stride),
                                     kLane...);
    }(std::make_integer_sequence<int, kCount>{});
  }
}

// Within every four units of kUnit lanes: units kA and kB of `a`, then the same two of `b`.
template <int kUnit, int kA, int kB, class Raw>
TAILFUSE_INLINE Raw two_of_each(Raw a, Raw b) {
  constexpr int kCell = sizeof(Raw) / sizeof(float);
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
    return __builtin_shufflevector(
        a, b,
        ((kLane / kUnit / 4 * 4 + (kLane / kUnit % 2 == 0 ? kA : kB)) * kUnit + kLane % kUnit +
         kLane / kUnit % 4 / 2 * kCell)...);
  }(std::make_integer_sequence<int, kCell>{});
}

// Transposes each square of four by four units.
template <int kUnit, class Raw>
TAILFUSE_INLINE void transpose_fours(Raw& r0, Raw& r1, Raw& r2, Raw& r3) {
  const Raw low01 = two_of_each<kUnit, 0, 1>(r0, r1);
  const Raw low23 = two_of_each<kUnit, 0, 1>(r2, r3);
  const Raw high01 = two_of_each<kUnit, 2, 3>(r0, r1);
  const Raw high23 = two_of_each<kUnit, 2, 3>(r2, r3);
  r0 = two_of_each<kUnit, 0, 2>(low01, low23);
  r1 = two_of_each<kUnit, 1, 3>(low01, low23);
  r2 = two_of_each<kUnit, 0, 2>(high01, high23);
  r3 = two_of_each<kUnit, 1, 3>(high01, high23);
}

// Or GCC works out the address of every row beforehand, and spills them.
template <class T>
TAILFUSE_INLINE void step_on(T*& row, Index pitch) {
  row += pitch;
  if (!__builtin_constant_p(pitch)) asm volatile("" : "+r"(row));
}

// Turns kCount rows of kRows into kRows rows of kCount, for kRows of 4 or, with kCount, 16. With 4,
// the loads do all the moves between 128-bit lanes. It calls store(place, row) for each.
template <int kCount, int kRows, class To, class From, class Store>
TAILFUSE_INLINE void transpose_square(To* out, Index out_pitch, const From* in, Index in_pitch,
                                      Store store) {
  typename Run<kCount>::Raw r[kRows];
  TAILFUSE_UNROLL
  for (int i = 0; i < kRows; i += 4) {
    TAILFUSE_UNROLL
    for (int j = i; j < i + 4; ++j, step_on(in, in_pitch)) {
      if constexpr (kRows == 4) {
        r[j] = load_quads<kCount>(in, 4 * in_pitch);
      } else {
        r[j] = load_raw<typename Run<kCount>::Raw>(in);
      }
    }
    transpose_fours<1>(r[i], r[i + 1], r[i + 2], r[i + 3]);
  }
  TAILFUSE_UNROLL
  for (int i = 0; i < 4; ++i, step_on(out, out_pitch)) {
    if constexpr (kRows > 4) transpose_fours<4>(r[i], r[i + 4], r[i + 8], r[i + 12]);
    TAILFUSE_UNROLL
    for (int j = 0; j < kRows; j += 4) store(out + j * out_pitch, r[i + j]);
  }
}

template <int kCount, int kRows, class To, class From>
TAILFUSE_INLINE void transpose_square(To* out, Index out_pitch, const From* in, Index in_pitch) {
  transpose_square<kCount, kRows>(out, out_pitch, in, in_pitch,
                                  [](To* to, auto row)
                                      __attribute__((always_inline)) { store_raw(to, row); });
}

// The rows that the fastest square makes.
inline constexpr int kSquareRows = kWidth == kCell ? kCell : 4;

// Calls body(start) for pieces of `size` that cover [begin, end). The last may reach back into
// what comes before it.
template <class Body>
TAILFUSE_INLINE void for_each_piece(Index begin, Index end, Index size, Body body) {
  for (; begin + size <= end; begin += size) body(begin);
  if (begin < end) body(end - size);
}

template <class To, class From>
struct Transposition {
  To* out;
  Index out_pitch;
  const From* in;
  Index in_pitch;
  Index rows;
  Index columns;
};

// The side with the long pitch is the tensor in memory: follow a few of its rows at a time, over a
// stretch short enough for the other side to stay in L1 until the next few.
template <int kCount, int kRows, bool kFollowsInput, class To, class From>
TAILFUSE_INLINE void transpose_along(const Transposition<To, From> t) {
  constexpr Index kStretch = kFollowsInput ? 2048 : 160;
  const Index length = kFollowsInput ? t.rows : t.columns;
  for (Index first = 0; first < length; first += kStretch) {
    const Index end = first + kStretch < length ? first + kStretch : length;
    for_each_piece(0, kFollowsInput ? t.columns : t.rows, kFollowsInput ? kCount : kRows,
                   [=](Index across) __attribute__((always_inline)) {
                     for_each_piece(first, end, kFollowsInput ? kRows : kCount,
                                    [=](Index along) __attribute__((always_inline)) {
                                      const Index i = kFollowsInput ? along : across;
                                      const Index j = kFollowsInput ? across : along;
                                      transpose_square<kCount, kRows>(
                                          t.out + i * t.out_pitch + j, t.out_pitch,
                                          t.in + j * t.in_pitch + i, t.in_pitch);
                                    });
                   });
  }
}

// out[i * out_pitch + j] = in[j * in_pitch + i], for i < rows and j < columns; both at least 4.
template <int kCount = kWidth, int kRows = kSquareRows, class To, class From>
void transpose(const Transposition<To, From> t) {
  if constexpr (kCount > 4) {
    if (t.columns < kCount) return transpose<kCount / 2, 4>(t);
  }
  if constexpr (kRows > 4) {
    if (t.rows < kRows) return transpose<kCount, 4>(t);
  }
  if (t.in_pitch > t.out_pitch) return transpose_along<kCount, kRows, true>(t);
  // A tile being stored. With its pitch a constant, the loop needs half the instructions.
  if (sizeof(From) == sizeof(float) && t.in_pitch == kCell)
    return transpose_along<kCount, kRows, false, To, From>(
        {t.out, t.out_pitch, t.in, kCell, t.rows, t.columns});
  transpose_along<kCount, kRows, false>(t);
}

// Vector kPart of the kRows that hold rows[0][0], rows[1][0] and so on.
template <int kPart, int kRows>
TAILFUSE_INLINE Floats interleaved(const Floats (&rows)[kRows]) {
  constexpr int kFirst = kPart * kWidth;
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
    const Floats two = __builtin_shufflevector(
        rows[0], rows[1],
        ((kFirst + kLane) / kRows + ((kFirst + kLane) % kRows == 1 ? kWidth : 0))...);
    return __builtin_shufflevector(
        two, rows[kRows - 1],
        ((kFirst + kLane) % kRows == 2 ? kWidth + (kFirst + kLane) / kRows : kLane)...);
  }(std::make_integer_sequence<int, kWidth>{});
}

// Two or three rows are too few to transpose. They have at least kWidth floats each.
template <int kRows, class To, class From>
void interleave(To* out, const From* in, Index in_pitch, Index count) {
  for_each_piece(0, count, kWidth, [=](Index i) __attribute__((always_inline)) {
    Floats rows[kRows];
    unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
      rows[r] = load_raw<Floats>(in + r * in_pitch + i);
    });
    unrolled<kRows>([&](auto part) __attribute__((always_inline)) {
      store_raw(out + kRows * i + Index{part} * kWidth, interleaved<part>(rows));
    });
  });
}

// Contiguous rows of at least 4, or rows filled with one value each.
template <int kCount = kWidth, class To, class From>
void copy_rows(const PlaneOf<To, From> plane) {
  using Raw = typename Run<kCount>::Raw;
  if constexpr (kCount > 4) {
    if (plane.inner.count < kCount) return copy_rows<kCount / 2>(plane);
  }
  // For so few channels, a loop along the row would take longer than the copying.
  if (const Index last = plane.inner.count - kCount; last <= kCount && plane.inner.stride[1] == 1) {
    for (Index row = 0; row < plane.outer.count; ++row) {
      To* const out = plane.out + row * plane.outer.stride[0];
      const From* const in = plane.in[0] + row * plane.outer.stride[1];
      store_raw(out, load_raw<Raw>(in));
      if (last > 0) store_raw(out + last, load_raw<Raw>(in + last));
    }
    return;
  }
  for (Index row = 0; row < plane.outer.count; ++row) {
    To* out = plane.out + row * plane.outer.stride[0];
    const From* in = plane.in[0] + row * plane.outer.stride[1];
    if (plane.inner.stride[1] == 0) {
      const float value = load_raw<Run<1>::Raw>(in)[0];
      for_each_piece(0, plane.inner.count, kCount,
                     [=](Index i) { store_raw(out + i, value - Raw{}); });
    } else {
      for_each_piece(0, plane.inner.count, kCount,
                     [=](Index i) { store_raw(out + i, load_raw<Raw>(in + i)); });
    }
  }
}

template <class To, class From>
void copy_row(To* out, const From* in, Index count) {
  Index i = 0;
  for (; i + kWidth <= count; i += kWidth) move_run<kWidth>(out + i, in + i);
  for (; i < count; ++i) move_run<1>(out + i, in + i);
}

// Rows of at least kWidth, from every other float. Another thread may be writing those in between,
// which it loads and drops.
template <class To, class From>
__attribute__((no_sanitize("thread"))) void copy_evens(const PlaneOf<To, From> plane) {
  for (Index row = 0; row < plane.outer.count; ++row) {
    To* const out = plane.out + row * plane.outer.stride[0];
    const From* const in = plane.in[0] + row * plane.outer.stride[1];
    for_each_piece(0, plane.inner.count, kWidth, [=](Index i) __attribute__((always_inline)) {
      [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
        // The second vector starts one early, so that it ends with the last float that is wanted.
        store_raw(out + i, __builtin_shufflevector(load_raw<Floats>(in + 2 * i),
                                                   load_raw<Floats>(in + 2 * i + kWidth - 1),
                                                   (2 * kLane + (2 * kLane < kWidth ? 0 : 1))...));
      }(std::make_integer_sequence<int, kWidth>{});
    });
  }
}

// Moves kRows rows side by side, which lie `apart`.
template <bool kStoring, int kRows, class To, class From>
TAILFUSE_INLINE void move_row(To* out, const From* in, const RowMove& task, const Loop& apart,
                              Index next = 0) {
  const auto each_row = [&](auto move) __attribute__((always_inline)) {
    TAILFUSE_UNROLL
    for (int r = 0; r < kRows; ++r) move(out + r * apart.stride[0], in + r * apart.stride[1]);
  };
  for (Index left = task.lanes / kCell; left > 0; --left) {
    each_row([=](To* to, const From* from) __attribute__((always_inline)) {
      if (!kStoring && kRows == 1 && left > kAhead / kCell) __builtin_prefetch(from + kAhead);
      // Rows of 16 bits are half as long, and end before the hardware has caught on.
      if (sizeof(From) == 2 && left % 2 == 0) __builtin_prefetch(from + next, 0, 2);
      TAILFUSE_UNROLL
      for (int lane = 0; lane < kCell; lane += kWidth) move_run<kWidth>(to + lane, from + lane);
    });
    in += kStoring ? task.per_slab : kCell;
    out += kStoring ? kCell : task.per_slab;
  }
  const Index rest = task.lanes % kCell;
  if (rest == 0) return;
  each_row([&](To* to, const From* from) __attribute__((always_inline)) {
    // Spare lanes never reach a result, but stale bits in them may be subnormal, which is slow.
    for (int lane = 0; !kStoring && lane < kCell; lane += kWidth) store_raw(to + lane, Floats{});
    unrolled<4>([&](auto bit) __attribute__((always_inline)) {
      constexpr int kCount = kCell / 2 >> bit;
      if ((rest & kCount) == 0) return;
      move_run<kCount>(to, from);
      from += kCount;
      to += kCount;
    });
  });
}

template <class To, class From>
void move_rows(const PlaneOf<To, From>& shared, const RowMove& shared_task) {
  const PlaneOf<To, From> plane = shared;
  RowMove task = shared_task;
  if constexpr (!std::is_same_v<To, From>) task.storing = sizeof(To) < sizeof(From);
  // A core gets more from memory when it reads several pages at once.
  constexpr int kStreams = 6;
  const Index each = task.storing ? 0 : plane.inner.count / kStreams;
  const Loop apart{kStreams, {each * plane.inner.stride[0], each * plane.inner.stride[1]}};
  for (Index i = 0; i < plane.outer.count; ++i) {
    for (Index j = 0; j < plane.inner.count; j = j + 1 == each ? each * kStreams : j + 1) {
      To* out = plane.out + i * plane.outer.stride[0] + j * plane.inner.stride[0];
      const From* in = plane.in[0] + i * plane.outer.stride[1] + j * plane.inner.stride[1];
      if (task.storing) {
        move_row<true, 1>(out, in, task, apart);
      } else if (j < each) {
        move_row<false, kStreams>(out, in, task, apart, 2 * plane.inner.stride[1]);
      } else {
        move_row<false, 1>(out, in, task, apart);
      }
    }
  }
}

// Rows of at least kWidth, which lie backwards.
template <class To, class From>
void copy_reversed(const PlaneOf<To, From> plane) {
  for (Index row = 0; row < plane.outer.count; ++row) {
    To* const out = plane.out + row * plane.outer.stride[0];
    const From* const in = plane.in[0] + row * plane.outer.stride[1];
    for_each_piece(0, plane.inner.count, kWidth, [=](Index i) {
      const auto x = load_raw<Floats>(in - i - (kWidth - 1));
      [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
        store_raw(out + i, __builtin_shufflevector(x, x, (kWidth - 1 - kLane)...));
      }(std::make_integer_sequence<int, kWidth>{});
    });
  }
}

template <class To, class From>
void copy(const PlaneOf<To, From>& plane) {
  const Loop outer = plane.outer;
  const Loop inner = plane.inner;
  if (inner.stride[0] == 1 && inner.count >= 4) {
    if (inner.stride[1] == 0 || inner.stride[1] == 1) return copy_rows(plane);
    if (inner.stride[1] == 2 && inner.count >= kWidth) return copy_evens(plane);
    if (inner.stride[1] == -1 && inner.count >= kWidth) return copy_reversed(plane);
    if (outer.stride[1] == 1 && outer.count >= 4) {
      return transpose(Transposition<To, From>{plane.out, outer.stride[0], plane.in[0],
                                               inner.stride[1], outer.count, inner.count});
    }
  }
  if (inner.stride[0] == 1 && outer.stride[0] == inner.count && outer.stride[1] == 1 &&
      outer.count >= kWidth) {
    if (inner.count == 2)
      return interleave<2>(plane.out, plane.in[0], inner.stride[1], outer.count);
    if (inner.count == 3)
      return interleave<3>(plane.out, plane.in[0], inner.stride[1], outer.count);
  }
  const Loop& shorter = inner.count < outer.count ? inner : outer;
  const Loop& longer = inner.count < outer.count ? outer : inner;
  for (Index i = 0; i < shorter.count; ++i) {
    To* out = plane.out + i * shorter.stride[0];
    const From* in = plane.in[0] + i * shorter.stride[1];
    for (Index j = 0; j < longer.count; ++j)
      move_run<1>(out + j * longer.stride[0], in + j * longer.stride[1]);
  }
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
