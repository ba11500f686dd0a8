// Kernels for any shape and strides: a thread, or for a long reduction a warp, makes one element.
#pragma once

#include "cuda/kernels/operands.h"

namespace tailfuse::cuda {

template <int kRank>
struct Point {
  // Counts from the last axis. Axes that the point lacks read as 0.
  TAILFUSE_INLINE Long from_end(int i) const { return i < kRank ? at[kRank - 1 - i] : 0; }

  Long at[kRank];
};

template <Long... kExtents>
struct Box {
  static constexpr int kRank = sizeof...(kExtents);
  static constexpr Long kCount = (kExtents * ...);

  // The point at a row-major position.
  static TAILFUSE_INLINE Point<kRank> point(Long position) {
    if constexpr (kCount <= 0x7FFFFFFF) return split(static_cast<unsigned>(position));
    return split(position);
  }

  // The point `inner` of the box at `outer` in a grid of such boxes.
  static TAILFUSE_INLINE Point<kRank> place(Point<kRank> outer, const Point<kRank>& inner) {
    int axis = 0;
    ((outer.at[axis] = outer.at[axis] * kExtents + inner.at[axis], ++axis), ...);
    return outer;
  }

 private:
  template <class Integer>
  static TAILFUSE_INLINE Point<kRank> split(Integer position) {
    constexpr Long extents[] = {kExtents...};
    Point<kRank> result;
    Long before = kCount;  // The product of the extents before the axis.
    TAILFUSE_UNROLL
    for (int axis = kRank - 1; axis >= 0; --axis) {
      before /= most<Long>(extents[axis], 1);
      result.at[axis] = extents[axis] == 1 ? 0
                        : before == 1      ? position
                                           : position % static_cast<Integer>(extents[axis]);
      position /= static_cast<Integer>(extents[axis]);
    }
    return result;
  }
};

template <class T>
inline constexpr bool kIsFloat = false;
template <>
inline constexpr bool kIsFloat<float> = true;
template <class T>
inline constexpr bool kIsBool = false;
template <>
inline constexpr bool kIsBool<bool> = true;

// How an element of type T lies in memory and in a register. Any byte but 0 is a true bool.
template <class T>
struct Element {
  using InMemory = T;
  using Loaded = Long;

  static TAILFUSE_INLINE Long load(const T* from) { return ptx::load(from); }
  static TAILFUSE_INLINE void store(T* to, Long x) { ptx::store(to, static_cast<T>(x)); }
};
template <>
struct Element<bool> : Element<unsigned char> {
  static TAILFUSE_INLINE Long load(const InMemory* from) { return Long{ptx::load(from) != 0}; }
};
template <Format kFormat, int kBytes>
struct Element<Stored<kFormat, kBytes>> {
  using InMemory = Stored<kFormat, kBytes>;
  using Loaded = Real;

  static TAILFUSE_INLINE Real load(const InMemory* from) {
    return InMemory{ptx::load(&from->raw)}.value();
  }
  static TAILFUSE_INLINE void store(InMemory* to, Real x) { write(to, x.value); }
};
template <>
struct Element<float> : Element<Stored<Format::float32>> {};
template <class T>
using Loaded = typename Element<T>::Loaded;

// A broadcast axis has stride 0. An `offset` counts further elements.
template <class T, int kSlot, Long... kStrides>
struct Tensor {
  using At = Point<sizeof...(kStrides)>;

  static TAILFUSE_INLINE auto* address(const Arguments& args, const At& point, Long offset = 0) {
    int axis = 0;
    ((offset += point.at[axis++] * kStrides), ...);
    return slot<typename Element<T>::InMemory>(args, kSlot) + offset;
  }
  static TAILFUSE_INLINE Loaded<T> load(const Arguments& args, const At& point, Long offset = 0) {
    return Element<T>::load(address(args, point, offset));
  }
  static TAILFUSE_INLINE void store(const Arguments& args, const At& point, Loaded<T> x,
                                    Long offset = 0) {
    Element<T>::store(address(args, point, offset), x);
  }
};

template <class Domain, class Body>
TAILFUSE_INLINE void for_each_point(Body body) {
  for (Long i = grid_thread(); i < Domain::kCount; i += grid_threads()) body(Domain::point(i));
}

template <class Domain, int kBatch, class Body>
TAILFUSE_INLINE void map_batch(Body body, Long position) {
  const auto store = body(Domain::point(position));
  if constexpr (kBatch > 1) map_batch<Domain, kBatch - 1>(body, position + kPlainBlock);
  store();
}

// body(point) loads and computes, and returns what stores. No load can pass a store, so a thread
// takes `kBatch` points before it stores any: with one, too few bytes would be in flight.
template <class Domain, int kBatch, class Body>
TAILFUSE_INLINE void map_points(Body body) {
  constexpr Long kSpan = Long{kBatch} * kPlainBlock;
  constexpr Long kWhole = Domain::kCount / kSpan * kSpan;
  for (Long first = ptx::block_index() * kSpan; first < kWhole; first += ptx::block_count() * kSpan)
    map_batch<Domain, kBatch>(body, first + ptx::thread_index());
  for (Long i = kWhole + grid_thread(); i < Domain::kCount; i += grid_threads())
    body(Domain::point(i))();
}

// Adds runs of products in float32, and the runs in float64. NaN is final, so it ends the sum.
// A `kLean` one takes few registers, for a caller that holds a tile in the others.
template <Rounding kRounding, bool kLean = false, class X, class W>
TAILFUSE_INLINE double dot(const X* x, Long x_stride, const W* w, Long w_stride, Long count) {
  constexpr int kRun = 64;
  double total = 0;
  for (; count > 0 && total == total; count -= kRun) {
    const int terms = static_cast<int>(least<Long>(count, kRun));
    float run = 0;
    const auto add = [&] {
      run += rounded<kRounding>(read_constant(x)) * rounded<kRounding>(read_constant(w));
      x += x_stride;
      w += w_stride;
    };
    if constexpr (kLean) {
      TAILFUSE_ROLLED
      for (int k = 0; k < terms; ++k) add();
    } else {
      for (int k = 0; k < terms; ++k) add();
    }
    total += run;
  }
  return total;
}

// Calls visit(input d, h, w, tap d, h, w) for the taps that land inside the input.
template <Slide kD, Slide kH, Slide kW, class Visit>
TAILFUSE_INLINE void for_each_tap(Long d, Long h, Long w, Visit visit) {
  for (Long i = 0; i < kD.kernel; ++i) {
    const Long z = source<kD>(d, i);
    for (Long j = 0; z >= 0 && j < kH.kernel; ++j) {
      const Long y = source<kH>(h, j);
      for (Long k = 0; y >= 0 && k < kW.kernel; ++k) {
        if (const Long x = source<kW>(w, k); x >= 0) visit(z, y, x, i, j, k);
      }
    }
  }
}

template <Convolution kConv, Rounding kRounding, bool kLean = false, int kRank>
TAILFUSE_INLINE Real convolve(const Arguments& args, const Point<kRank>& out) {
  const Long group = out.at[1] / kConv.w.extent.n;
  const Long channel = out.at[1] % kConv.w.extent.n;
  double total = 0;
  for_each_tap<kConv.d, kConv.h, kConv.width>(
      kRank > 4 ? out.from_end(2) : 0, kRank > 3 ? out.from_end(1) : 0, out.from_end(0),
      [&](Long z, Long y, Long x, Long i, Long j, Long k) {
        if (total != total) return;
        total += dot<kRounding, kLean>(
            address<kConv.x>(args, out.at[0], group * kConv.w.extent.c, z, y, x), kConv.x.stride.c,
            address<kConv.w>(args, channel, 0, i, j, k) + group * kConv.w_group_stride,
            kConv.w.stride.c, kConv.w.extent.c);
      });
  return static_cast<float>(total);
}

// `point` with its last three axes replaced, as far as it has them.
template <int kRank>
TAILFUSE_INLINE Point<kRank> moved_to(Point<kRank> point, Long z, Long y, Long x) {
  point.at[kRank - 1] = x;
  if constexpr (kRank > 1) point.at[kRank - 2] = y;
  if constexpr (kRank > 2) point.at[kRank - 3] = z;
  return point;
}

enum class Divisor : unsigned char { one, taps_inside, taps_with_padding };

template <Slide kSlide>
TAILFUSE_INLINE Long taps_with_padding(Long out) {
  return least<Long>(kSlide.kernel, kSlide.input + 2 * kSlide.padding - out * kSlide.stride);
}

template <class Reducer, Divisor kDivisor, class Input, Slide kD, Slide kH, Slide kW, int kRank>
TAILFUSE_INLINE Real pool(const Arguments& args, const Point<kRank>& out) {
  using Total = typename Reducer::Total;
  const Long d = out.from_end(2), h = out.from_end(1), w = out.from_end(0);
  Total total = Reducer::identity();
  Long count = 0;
  for_each_tap<kD, kH, kW>(d, h, w, [&](Long z, Long y, Long x, Long, Long, Long) {
    total = Reducer::combine(total, Total{Input::load(args, moved_to(out, z, y, x)).value});
    ++count;
  });
  if constexpr (kDivisor == Divisor::one) return static_cast<float>(total);
  if constexpr (kDivisor == Divisor::taps_with_padding)
    count = taps_with_padding<kD>(d) * taps_with_padding<kH>(h) * taps_with_padding<kW>(w);
  return Real(static_cast<float>(total)) / static_cast<float>(count);
}

template <Slide kSlide>
struct AdaptiveRange {
  TAILFUSE_INLINE explicit AdaptiveRange(Long out)
      : begin(out * kSlide.input / kSlide.output),
        end(blocks_of((out + 1) * kSlide.input, kSlide.output)) {}

  Long begin, end;
};

template <class Reducer, bool kAverages, class Input, Slide kD, Slide kH, Slide kW, int kRank>
TAILFUSE_INLINE Real adaptive_pool(const Arguments& args, const Point<kRank>& out) {
  const AdaptiveRange<kD> d(out.from_end(2));
  const AdaptiveRange<kH> h(out.from_end(1));
  const AdaptiveRange<kW> w(out.from_end(0));
  using Total = typename Reducer::Total;
  Total total = Reducer::identity();
  for (Long z = d.begin; z < d.end; ++z) {
    for (Long y = h.begin; y < h.end; ++y) {
      for (Long x = w.begin; x < w.end; ++x)
        total = Reducer::combine(total, Total{Input::load(args, moved_to(out, z, y, x)).value});
    }
  }
  if constexpr (!kAverages) return static_cast<float>(total);
  const Long count = (d.end - d.begin) * (h.end - h.begin) * (w.end - w.begin);
  return Real(static_cast<float>(total)) / static_cast<float>(count);
}

enum class Gather : unsigned char { pad, reflect_pad, replicate_pad, circular_pad, upsample };

// One axis of a gather.
struct Gathered {
  Long input, output, before;
};

// Turns an index of the result into one of the operand. Returns false if it has none.
template <Gather kHow, Gathered kAxis>
TAILFUSE_INLINE bool to_source(Long& index) {
  if constexpr (kAxis.input == kAxis.output) return true;
  constexpr Long kLast = kAxis.input - 1;
  index = kHow == Gather::upsample ? index * kAxis.input / kAxis.output : index - kAxis.before;
  if (index >= 0 && index <= kLast) return true;
  if constexpr (kHow == Gather::reflect_pad) index = index < 0 ? -index : 2 * kLast - index;
  if constexpr (kHow == Gather::replicate_pad) index = index < 0 ? 0 : kLast;
  if constexpr (kHow == Gather::circular_pad) index += index < 0 ? kAxis.input : -kAxis.input;
  return kHow != Gather::pad;
}

template <Gather kHow, class Input, Gathered... kAxes>
TAILFUSE_INLINE Real gather(const Arguments& args, typename Input::At point, Real fill) {
  int axis = 0;
  return (to_source<kHow, kAxes>(point.at[axis++]) && ...) ? Input::load(args, point) : fill;
}

template <Long... kEntries>
TAILFUSE_INLINE Long entry(Long index) {
  Long found = 0;
  ((found = index-- == 0 ? kEntries : found), ...);
  return found;
}

template <class Input, int kAxis, Long kStep, int kRank>
TAILFUSE_INLINE Real span_sum(const Arguments& args, Point<kRank> point, Long first, Long count) {
  double total = 0;
  for (Long i = 0; i < count; ++i) {
    point.at[kAxis] = first + i * kStep;
    total += Input::load(args, point).value;
  }
  return static_cast<float>(total);
}

// Sets gates[0] if every element of every guarded input passes, and otherwise gates[1]. One warp
// runs it. Each of `holds` tests the share of one input that falls to its lane.
template <class... Holds>
TAILFUSE_INLINE void set_gates(int* gates, Holds... holds) {
  const bool fails = ptx::ballot(!(holds && ...)) != 0;
  if (lane_index() < 2) ptx::store(gates + lane_index(), int{fails == (lane_index() == 1)});
}

// Opens gates[1] after all, unless the probe that follows the gates is finite.
TAILFUSE_INLINE void follow_probe(int* gates) {
  const float probe = ptx::load(reinterpret_cast<const float*>(gates + 2));
  if (lane_index() == 0 && !is_finite(probe)) ptx::store(gates + 1, 1);
}

template <class Domain, class Input>
TAILFUSE_INLINE bool guard_holds(const Arguments& args, Real lowest, Real highest) {
  bool holds = true;
  for (Long i = lane_index(); i < Domain::kCount; i += kWarp) {
    const float x = Input::load(args, Domain::point(i)).value;
    holds = holds && x >= lowest.value && x <= highest.value;
  }
  return holds;
}

}  // namespace tailfuse::cuda
