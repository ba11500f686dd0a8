// A tail on the registers of one tile. A value is anything that maps a Slot to a Real: generated
// lambdas for pointwise ops, and Fragments for what has to be held. All loops unroll, so every
// slot is a constant and every Fragment lives in registers.
#pragma once

#include "cuda/kernels/activations.h"
#include "cuda/kernels/basics.h"

namespace tailfuse::cuda {

// One of a thread's elements: channel 0 or 1, plane, row, and which of its columns.
struct Slot {
  int c, z, y, x;
};

// Where a thread's part of a tile lies. Lane 4 g + q of a warp has its channels g and g + 8.
struct Place {
  int sample;
  int first_channel;  // Of the warp.
  int d, h, w;        // In tiles. Where tiles wrap, d and h are only the phase.
  unsigned staging;

  TAILFUSE_INLINE int channel(int c) const { return first_channel + lane_index() / 4 + 8 * c; }
};

// A sample, and a band of one phase in it.
struct Band {
  int sample, d, h;
};

template <int kPlanes, int kRows>
TAILFUSE_INLINE Band band_at(unsigned number) {
  return {static_cast<int>(number / kRows / kPlanes), static_cast<int>(number / kRows % kPlanes),
          static_cast<int>(number % kRows)};
}

template <Layout kLayout>
struct Coordinates {
  static constexpr int kColumns = kLayout.columns();
  static constexpr int kGroupColumns = kLayout.group_columns();
  static constexpr bool kWraps = kLayout.wraps();

  // The column of slot x within the tile, counted from that of slot 0, and from the tile's first.
  static TAILFUSE_INLINE int columns_to(int x) {
    return x / kLayout.run * kGroupColumns + x % kLayout.run;
  }
  static TAILFUSE_INLINE int column(int x) {
    return lane_index() % 4 / kLayout.copies * kLayout.run + columns_to(x);
  }

  TAILFUSE_INLINE Coordinates(const Place& place, Slot s) : Coordinates(place, s, column(s.x)) {}

  // For any column of the tile, in the row of `s`.
  TAILFUSE_INLINE Coordinates(const Place& place, Slot s, int tile_column)
      : n(place.sample),
        c(place.channel(s.c)),
        d(place.d),
        h(place.h),
        w(place.w * kColumns + tile_column) {
    if constexpr (kWraps) {
      const Band band = band_at<kLayout.wrap.planes, kLayout.wrap.rows>(static_cast<unsigned>(w) /
                                                                        kLayout.wrap.pitch);
      n = band.sample;
      d += band.d * kLayout.wrap.plane_phases;
      h += band.h * kLayout.wrap.row_phases;
      w = static_cast<int>(static_cast<unsigned>(w) % kLayout.wrap.pitch);
    }
    d = d * kLayout.depth + s.z;
    h = h * kLayout.rows + s.y;
  }

  TAILFUSE_INLINE bool is_inside() const {
    return (!kWraps || n < kLayout.extent.n) && d < kLayout.extent.d && h < kLayout.extent.h &&
           w < kLayout.extent.w;
  }

  int n, c, d, h, w;
};

// A value that changes only every `kSpan` column slots, as the statistics of a row or group do.
template <Layout kLayout, int kSpan = 1>
struct Fragment {
  static constexpr int kSlots = kLayout.slots() / kSpan;

  template <class Value>
  TAILFUSE_INLINE explicit Fragment(const Value& value) {
    TAILFUSE_UNROLL
    for (int x = 0; x < kSlots; ++x) {
      TAILFUSE_UNROLL
      for (int i = 0; i < 2 * kLayout.depth * kLayout.rows; ++i) {
        values[i][x] = value(Slot{i % 2, i / 2 / kLayout.rows, i / 2 % kLayout.rows, x * kSpan});
      }
    }
  }

  TAILFUSE_INLINE Real operator()(Slot s) const {
    return values[(s.z * kLayout.rows + s.y) * 2 + s.c][s.x / kSpan];
  }

  Real values[2 * kLayout.depth * kLayout.rows][kSlots];
};

// An extent of 0 in the view says that no tile reaches past that axis.
template <Layout kLayout, View kView>
TAILFUSE_INLINE Real load(const Arguments& args, const Place& place, Slot s) {
  const Coordinates<kLayout> at(place, s);
  const bool inside = (kView.extent.n == 0 || at.n < kView.extent.n) &&
                      (kView.extent.c == 0 || at.c < kView.extent.c) &&
                      (kView.extent.d == 0 || at.d < kView.extent.d) &&
                      (kView.extent.h == 0 || at.h < kView.extent.h) &&
                      (kView.extent.w == 0 || at.w < kView.extent.w);
  const int along = at.kWraps ? 0 : at.columns_to(s.x);
  const auto* const row = ptx::opaque(address<kView>(args, at.n, at.c, at.d, at.h, at.w - along));
  return inside ? read_constant(row + along * kView.stride.w) : 0.0f;
}

// A value that is the same all over a channel of a tile.
struct PerChannel {
  template <class Value>
  TAILFUSE_INLINE explicit PerChannel(const Value& value)
      : values{value(Slot{0, 0, 0, 0}), value(Slot{1, 0, 0, 0})} {}

  TAILFUSE_INLINE Real operator()(Slot s) const { return values[s.c]; }

  Real values[2];
};

// A convolution's sums, before the scale of their channel's weights, which is a power of two, and
// before its shift. Pools and means pass through both, which then cost nothing for most elements.
template <class Raw>
struct Scaled {
  TAILFUSE_INLINE Real operator()(Slot s) const { return raw(s) * scale(s) + shift(s); }

  Raw raw;
  PerChannel scale, shift;
};

// reduce(value), for a reduction that commutes with a positive scale and a shift.
template <class Value, class Reducer>
TAILFUSE_INLINE auto through(const Value& value, Reducer reduce) {
  return reduce(value);
}

template <class Raw, class Reducer>
TAILFUSE_INLINE auto through(const Scaled<Raw>& value, Reducer reduce) {
  return Scaled<decltype(reduce(value.raw))>{reduce(value.raw), value.scale, value.shift};
}

template <class X, class Y>
TAILFUSE_INLINE Real difference(const X& x, const Y& y, Slot s) {
  return x(s) - y(s);
}

// Both come from the same sums. Their shifts cancel, unless they are infinite.
template <class X, class Y>
TAILFUSE_INLINE Real difference(const Scaled<X>& x, const Scaled<Y>& y, Slot s) {
  return x.raw(s) * x.scale(s) + ((x.shift(s) - y.shift(s)) - y.raw(s) * y.scale(s));
}

// A pool whose windows neither overlap nor pad, from layout `kFrom` to `kTo`. A window wider than
// a lane's run takes in neighbouring lanes.
template <class Reducer, Layout kFrom, Layout kTo, class Value>
TAILFUSE_INLINE Fragment<kTo> pool_tile(const Value& value, float factor) {
  constexpr int kPlanes = kFrom.depth / kTo.depth;
  constexpr int kRows = kFrom.rows / kTo.rows;
  constexpr int kSlots = kFrom.run / kTo.run;
  return Fragment<kTo>([&](Slot s) -> Real {
    float total = 0;
    TAILFUSE_UNROLL
    for (int i = 0; i < kPlanes * kRows * kSlots; ++i) {
      const Real x = value(Slot{s.c, s.z * kPlanes + i / kSlots / kRows,
                                s.y * kRows + i / kSlots % kRows, s.x * kSlots + i % kSlots});
      total = i == 0 ? x.value : Reducer::combine(total, x.value);
    }
    return reduce_lanes<Reducer, kFrom.copies, kTo.copies>(total) * factor;
  });
}

// The average pool of x * scale + shift, where only x changes from row to row of a window. Each
// product is added as it is made, and the shifts are added once.
template <Layout kFrom, Layout kTo, class X, class Scale, class Shift>
TAILFUSE_INLINE Fragment<kTo> pool_products(const X& x, const Scale& scale, const Shift& shift,
                                            float factor) {
  constexpr int kRows = kFrom.rows / kTo.rows;
  constexpr int kLines = kFrom.depth / kTo.depth * kRows;
  constexpr int kSlots = kFrom.run / kTo.run;
  return Fragment<kTo>([&](Slot s) -> Real {
    const auto slot = [&](int line, int column) {
      return Slot{s.c, s.z * (kLines / kRows) + line / kRows, s.y * kRows + line % kRows,
                  s.x * kSlots + column};
    };
    Real total = shift(slot(0, 0));
    TAILFUSE_UNROLL
    for (int i = 1; i < kSlots; ++i) total = total + shift(slot(0, i));
    total = total * static_cast<float>(kLines);
    TAILFUSE_UNROLL
    for (int i = 0; i < kLines * kSlots; ++i)
      total = x(slot(i / kSlots, i % kSlots)) * scale(slot(0, i % kSlots)) + total;
    return reduce_lanes<Sum, kFrom.copies, kTo.copies>(total.value) * factor;
  });
}

// The elements of one channel that a reduction takes from a tile: `kSpan` column slots of each of
// the four lanes, in one row, or with `kWhole` in all of the tile's rows. Each function takes the
// first slot of them.
template <Layout kLayout, int kSpan, bool kWhole>
struct Segment {
  static constexpr int kRows = kWhole ? kLayout.rows : 1;
  static constexpr int kPlanes = kWhole ? kLayout.depth : 1;
  static constexpr int kCount = kPlanes * kRows * kSpan;
  static constexpr int kColumns = kSpan * 4 / kLayout.copies;
  static constexpr bool kAlwaysFull = kLayout.extent.w % kColumns == 0 &&
                                      kLayout.extent.h % kRows == 0 &&
                                      kLayout.extent.d % kPlanes == 0;

  template <class Reducer, class Value>
  TAILFUSE_INLINE Real reduce(const Value& value, Slot first) const {
    float total = 0;
    TAILFUSE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Slot s = after(first, i);
      float x = value(s).value;
      if (!kAlwaysFull && !Coordinates<kLayout>(place, s).is_inside()) x = Reducer::identity();
      total = i == 0 ? x : Reducer::combine(total, x);
    }
    return reduce_lanes<Reducer, kLayout.copies, 4>(total);
  }

  // The mean of equal elements is exact, and a large one costs no accuracy. For a power of two, a
  // sum in pairs sees to that. Otherwise it sums the differences from the first element.
  template <class Value>
  TAILFUSE_INLINE Real mean(const Value& value, Slot first) const {
    if constexpr (kAlwaysFull && (kCount & (kCount - 1)) == 0) {
      return reduce_lanes<Sum, kLayout.copies, 4>(sum_in_pairs<0, kCount>(value, first)) * share();
    } else {
      const Real pivot = finite_or_zero(ptx::shuffle(value(first).value, lane_index() / 4 * 4));
      return pivot + reduce<Sum>([&](Slot s) { return value(s) - pivot; }, first) * share();
    }
  }

  template <class Value, class Centre>
  TAILFUSE_INLINE Real sum_squares(const Value& value, const Centre& centre, Slot first) const {
    const auto square = [&](Slot s) {
      const Real distance = difference(value, centre, s);
      return distance * distance;
    };
    return reduce<Sum>(square, first);
  }

  template <class Value, class Centre>
  TAILFUSE_INLINE Real sum_exps(const Value& value, const Centre& centre, Slot first) const {
    const Real shift = finite_or_zero(centre(first).value);
    return reduce<Sum>([&](Slot s) { return ops::exp(value(s) - shift); }, first);
  }

  // 1 over the number of elements.
  TAILFUSE_INLINE Real share() const {
    if constexpr (kAlwaysFull) return 1.0f / (kPlanes * kRows * kColumns);
    const auto inside = [](Long extent, int tile, int size) {
      return least(size, static_cast<int>(extent) - tile * size);
    };
    int count = inside(kLayout.extent.w, place.w, kColumns);
    if constexpr (kWhole)
      count *=
          inside(kLayout.extent.h, place.h, kRows) * inside(kLayout.extent.d, place.d, kPlanes);
    return Real(1.0f) / static_cast<float>(count);
  }

  static TAILFUSE_INLINE Slot after(Slot first, int i) {
    return {first.c, first.z + i / kSpan / kRows, first.y + i / kSpan % kRows, first.x + i % kSpan};
  }

  template <int kBegin, int kTerms, class Value>
  static TAILFUSE_INLINE float sum_in_pairs(const Value& value, Slot first) {
    if constexpr (kTerms == 1) {
      return value(after(first, kBegin)).value;
    } else {
      return sum_in_pairs<kBegin, kTerms / 2>(value, first) +
             sum_in_pairs<kBegin + kTerms / 2, kTerms / 2>(value, first);
    }
  }

  const Place& place;
};

}  // namespace tailfuse::cuda
