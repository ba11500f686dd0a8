// A tail on the registers of one tile. A value is anything that maps a Slot to a Real: generated
// lambdas for pointwise ops, and Fragments for what has to be held. All loops unroll, so every
// slot is a constant and every Fragment lives in registers.
#pragma once

#include "cuda/kernels/basics.h"
#include "cuda/kernels/real.h"

namespace tailfuse::cuda {

// One of a thread's elements: channel 0 or 1, plane, row, and which of its columns.
struct Slot {
  int c, z, y, x;
};

// Where a thread's part of a tile lies. Lane 4 g + q of a warp has its channels g and g + 8.
struct Place {
  int sample;
  int first_channel;  // Of the warp.
  int d, h, w;        // In tiles.
  unsigned staging;

  TAILFUSE_INLINE int channel(int c) const { return first_channel + lane_index() / 4 + 8 * c; }
};

template <Layout kLayout>
struct Coordinates {
  static constexpr int kColumns = kLayout.columns();
  static constexpr int kGroupColumns = kLayout.group_columns();

  // The column of slot x within the tile.
  static TAILFUSE_INLINE int column(int x) {
    return lane_index() % 4 / kLayout.copies * kLayout.run +
           (x / kLayout.run * kGroupColumns + x % kLayout.run);
  }

  TAILFUSE_INLINE Coordinates(const Place& place, Slot s)
      : c(place.channel(s.c)),
        d(place.d * kLayout.depth + s.z),
        h(place.h * kLayout.rows + s.y),
        w(place.w * kColumns + column(s.x)) {}

  TAILFUSE_INLINE bool is_inside() const {
    return d < kLayout.extent.d && h < kLayout.extent.h && w < kLayout.extent.w;
  }

  int c, d, h, w;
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
  const bool inside = (kView.extent.c == 0 || at.c < kView.extent.c) &&
                      (kView.extent.d == 0 || at.d < kView.extent.d) &&
                      (kView.extent.h == 0 || at.h < kView.extent.h) &&
                      (kView.extent.w == 0 || at.w < kView.extent.w);
  return inside ? ptx::load_constant(address<kView>(args, place.sample, at.c, at.d, at.h, at.w))
                : 0.0f;
}

// A value that is the same all over a channel of a tile.
struct PerChannel {
  template <class Value>
  TAILFUSE_INLINE explicit PerChannel(const Value& value)
      : values{value(Slot{0, 0, 0, 0}), value(Slot{1, 0, 0, 0})} {}

  TAILFUSE_INLINE Real operator()(Slot s) const { return values[s.c]; }

  Real values[2];
};

// A pool whose windows neither overlap nor pad, from layout `kFrom` to `kTo`. A window wider than
// a lane's run takes in neighbouring lanes.
template <class Fold, Layout kFrom, Layout kTo, class Value>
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
      total = i == 0 ? x.value : Fold::combine(total, x.value);
    }
    return fold_lanes<Fold, kFrom.copies, kTo.copies>(total) * factor;
  });
}

// The elements of one channel that a reduction takes from a tile: `kSpan` column slots of each of
// the four lanes, in one row, or with `kWhole` in all of the tile's rows. Each function takes the
// first slot of them.
template <Layout kLayout, int kSpan, bool kWhole>
struct Segment {
  static constexpr int kRows = kWhole ? kLayout.rows : 1;
  static constexpr int kPlanes = kWhole ? kLayout.depth : 1;
  static constexpr int kColumns = kSpan * 4 / kLayout.copies;
  static constexpr bool kAlwaysFull = kLayout.extent.w % kColumns == 0 &&
                                      kLayout.extent.h % kRows == 0 &&
                                      kLayout.extent.d % kPlanes == 0;

  template <class Fold, class Value>
  TAILFUSE_INLINE Real fold(const Value& value, Slot first) const {
    float total = 0;
    TAILFUSE_UNROLL
    for (int i = 0; i < kPlanes * kRows * kSpan; ++i) {
      const Slot s{first.c, first.z + i / kSpan / kRows, first.y + i / kSpan % kRows,
                   first.x + i % kSpan};
      float x = value(s).value;
      if (!kAlwaysFull && !Coordinates<kLayout>(place, s).is_inside()) x = Fold::identity();
      total = i == 0 ? x : Fold::combine(total, x);
    }
    return fold_lanes<Fold, kLayout.copies, 4>(total);
  }

  // Sums the differences from the first element, so that a large mean costs no accuracy.
  template <class Value>
  TAILFUSE_INLINE Real mean(const Value& value, Slot first) const {
    const Real pivot = finite_or_zero(ptx::shuffle(value(first).value, lane_index() / 4 * 4));
    return pivot + fold<Sum>([&](Slot s) { return value(s) - pivot; }, first) * share();
  }

  template <class Value>
  TAILFUSE_INLINE Real sum_squares(const Value& value, Real centre, Slot first) const {
    const auto square = [&](Slot s) {
      const Real distance = value(s) - centre;
      return distance * distance;
    };
    return fold<Sum>(square, first);
  }

  template <class Value>
  TAILFUSE_INLINE Real sum_exps(const Value& value, Real centre, Slot first) const {
    const Real shift = finite_or_zero(centre.value);
    return fold<Sum>([&](Slot s) { return ops::exp(value(s) - shift); }, first);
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

  const Place& place;
};

}  // namespace tailfuse::cuda
