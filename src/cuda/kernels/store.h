// From a tile's registers to global memory.
#pragma once

#include "cuda/kernels/tail.h"

// Offsets within a tile are 32-bit on purpose, for a GPU multiplies those faster.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)
namespace tailfuse::cuda {

// Each lane writes its own elements, which suits channels-last tensors and single columns.
template <Layout kLayout, View kView, class Value>
TAILFUSE_INLINE void store_directly(const Arguments& args, const Place& place, const Value& value,
                                    Slot row) {
  constexpr int kSlots = kView.extent.w == 1 && kLayout.wrap.pitch == 0 ? 1 : kLayout.slots();
  TAILFUSE_UNROLL
  for (int i = 0; i < 2 * kSlots; ++i) {
    const Slot s{i % 2, row.z, row.y, i / 2};
    const Coordinates<kLayout> at(place, s);
    const float result = value(s).value;
    if (lane_index() % kLayout.copies == 0 && at.is_inside() && at.c < kView.extent.c &&
        at.w < kView.extent.w)
      write(address<kView>(args, at.n, at.c, at.d, at.h, at.w), result);
  }
}

// A warp's lanes hold a few columns each of eight channels. They pass through shared memory, where
// each channel's run is aligned to four elements as it will be in global memory. Whole sectors then
// leave four elements to a lane, and only the two at the ends are written in parts. Staging holds
// floats, which are rounded to the tensor's type as they leave.
template <Layout kLayout, View kView>
class StagedStore {
  static constexpr Format kFormat = kView.format;
  static constexpr int kSector = kView.sector();
  using InMemory = Stored<kFormat>;

 public:
  static constexpr int kRows =
      kLayout.joins_rows(kSector) && kView.stride.h == kView.extent.w ? kLayout.rows : 1;

  // For the run that starts in `row`.
  template <class Value>
  static TAILFUSE_INLINE void run(const Arguments& args, const Place& place, const Value& value,
                                  Slot row) {
    const At at(place, row, 0);
    if (!At::kWraps && at.w >= kWidth) return;
    InMemory* const first =
        ptx::opaque(address<kView>(args, at.n, place.first_channel, at.d, at.h, at.w));
    const int length = kRows > 1 ? least<int>(kRows, kView.extent.h - at.h) * kWidth
                                 : least(kColumns, kWidth - at.w);
    const int own = lane_index() / 4;
    const auto place_of = [&](int c) {
      const int lead = lead_of(first, own, c);
      return ptx::opaque(place.staging + 4 * (start_of(own, lead) + lead + At::column(0)));
    };
    const unsigned shared_place = place_of(0);
    TAILFUSE_UNROLL
    for (int c = 0; c < 2; ++c) {
      const unsigned to = kHalvesAlike || c == 0 ? shared_place : place_of(c);
      stage(value, {c, row.z, row.y, 0}, to);
      ptx::sync_warp();
      if constexpr (At::kWraps) {
        scatter(args, place, row, place.first_channel + 8 * c, place.staging + 4 * lane_index());
      } else {
        TAILFUSE_UNROLL
        for (int pass = 0; pass < 8; pass += kWarp / kLanes)
          drain(place, first, length, pass + lane_index() / kLanes, c);
      }
      ptx::sync_warp();
    }
  }

 private:
  using At = Coordinates<kLayout>;
  static constexpr int kColumns = kLayout.columns();
  static constexpr int kWidth = static_cast<int>(kView.extent.w);
  static constexpr int kRun = kRows > 1 ? kRows* kWidth : kColumns;
  static constexpr int kShortest = kRows > 1 ? (kView.extent.h - 1) % kRows* kWidth + kWidth
                                             : (kWidth - 1) % kColumns + 1;
  // A run's elements leave one by one as far as a multiple of this, and after the last.
  static constexpr int kEdge = 8;
  // Whether channels that are eight apart lie alike in their sectors, and so share their places.
  static constexpr bool kHalvesAlike = 8 * kView.stride.c % kSector == 0;
  static constexpr int kLanes = kRun > 16 ? 8 : 4;  // That write one channel.
  // Every run starts at the start of its staging, and if it does not wrap, ends on four elements.
  static constexpr bool kRegular =
      At::kWraps || (kView.aligned && kView.has_rows_apart(kSector) && kRows == 1 &&
                     kColumns % kSector == 0 && kWidth % 4 == 0);
  static constexpr int kVector = !kRegular ? 1 : kLayout.run % 4 == 0 ? 4 : 2 - kLayout.run % 2;
  // An odd multiple of what four lanes write at once keeps the channels in different banks.
  static constexpr int kPitch = kRegular
                                    ? least<int>((blocks_of(kRun, 4 * kVector) | 1) * 4 * kVector,
                                                 staged_pitch(kRun, kSector))
                                    : staged_pitch(kRun, kSector);

  // The elements of its sector that lie before the run that is `channels` + 8 `c` after the one at
  // `first`.
  static TAILFUSE_INLINE int lead_of(InMemory* first, int channels, int c) {
    const auto start = static_cast<unsigned>(reinterpret_cast<Long>(first)) / bytes_of(kFormat);
    if constexpr (!kHalvesAlike) channels += 8 * c;
    return kRegular
               ? 0
               : static_cast<int>((start + channels * (kView.stride.c & (kSector - 1))) % kSector);
  }

  // Where a channel's first sector starts in the staging, in floats. The run itself then starts
  // in the same four for any `lead`, which keeps channels of an odd stride in different banks.
  static TAILFUSE_INLINE int start_of(int channel, int lead) {
    return channel * kPitch + (kRegular ? 0 : kSector - 4 - (lead & -4));
  }

  template <class Value>
  static TAILFUSE_INLINE void stage(const Value& value, Slot row, unsigned to) {
    constexpr int kSlots = kLayout.slots();
    TAILFUSE_UNROLL
    for (int i = 0; i < kRows * kSlots; i += kVector) {
      const int y = i / kSlots;
      const int x = i % kSlots;
      float run[kVector];
      TAILFUSE_UNROLL
      for (int k = 0; k < kVector; ++k) run[k] = value(Slot{row.c, row.z, row.y + y, x + k}).value;
      const bool may_overrun = kRows > 1 && (x / kLayout.run + 1) * At::kGroupColumns > kWidth;
      if (lane_index() % kLayout.copies == 0 && (!may_overrun || At::column(x) < kWidth))
        ptx::store_shared(to + 4 * (y * kWidth + At::columns_to(x)), run);
    }
  }

  // Places count elements from the start of the run's first sector. A lane's addresses differ only
  // by constants, which cost no instruction.
  static TAILFUSE_INLINE void drain(const Place& place, InMemory* first, int length, int channel,
                                    int c) {
    const bool exists =
        kView.extent.c % 16 == 0 || place.first_channel + channel + 8 * c < kView.extent.c;
    const int member = lane_index() % kLanes;
    const int lead = lead_of(first, channel, c);
    const int end = lead + length;
    const int whole_end = kRegular ? end : end & -kEdge;
    const int first_edge = kEdge < kSector && lead > kEdge ? kEdge : 0;
    const int whole_begin = lead == 0 ? 0 : first_edge + kEdge;
    InMemory* const sectors = ptx::opaque(first + channel * kView.stride.c - lead);
    const Long later = 8 * c * kView.stride.c;
    const unsigned start = place.staging + 4 * start_of(channel, lead);

    constexpr int kMostWhole = kRegular ? kRun : (kRun + kSector - 1) / kEdge * kEdge;
    constexpr int kLeastWhole = kRegular ? kShortest : kShortest / kEdge * kEdge;
    InMemory* const to = ptx::opaque(ptx::opaque(sectors + 4 * member) + later);
    const unsigned from = ptx::opaque(start + 16 * member);
    const int room = whole_end - 4 * member;
    TAILFUSE_UNROLL
    for (int x = 0; x < kMostWhole; x += 4 * kLanes) {
      const bool is_whole =
          (x + 4 * kLanes <= kLeastWhole || x < room) && (x > 0 || 4 * member >= whole_begin);
      write_staged<4>(exists && is_whole, to + x, from + 4 * x);
    }
    if constexpr (!kRegular) {
      const unsigned own = ptx::opaque(start + 4 * member);
      const int last = kShortest < kEdge ? most(whole_end, whole_begin) : whole_end;
      InMemory* const front = ptx::opaque(sectors + member) + later;
      TAILFUSE_UNROLL
      for (int x = 0; x < kEdge; x += kLanes) {
        const int at = first_edge + x + member;
        const bool in_front = at >= lead && at < whole_begin && (kShortest >= kEdge || at < end);
        write_staged<1>(exists && in_front, front + first_edge + x, own + 4 * first_edge + 4 * x);
        write_staged<1>(exists && x + member < end - last, front + last + x,
                        own + 4 * last + 4 * x);
      }
    }
  }

  // Where tiles wrap, each column has its own place. Adjacent lanes still write adjacent elements.
  static TAILFUSE_INLINE void scatter(const Arguments& args, const Place& place, Slot row,
                                      int channel, unsigned from) {
    TAILFUSE_ROLLED
    for (int x = 0; x < kColumns; x += kWarp) {
      const int column = x + lane_index();
      const At at(place, row, column);
      InMemory* const to = address<kView>(args, at.n, channel, at.d, at.h, at.w);
      TAILFUSE_UNROLL
      for (int c = 0; c < 8; ++c) {
        const bool exists = kView.extent.c % 16 == 0 || channel + c < kView.extent.c;
        write_staged<1>(exists && column < kColumns && at.is_inside(), to + c * kView.stride.c,
                        from + 4 * (c * kPitch + x));
      }
    }
  }
};

template <Layout kLayout, View kView, class Value>
TAILFUSE_INLINE void store(const Arguments& args, const Place& place, const Value& value) {
  using Staged = StagedStore<kLayout, kView>;
  constexpr bool kStages = kView.stride.w == 1 && kView.extent.w > 1;
  if (kView.extent.c % (2 * kTileRows) != 0 && place.first_channel >= kView.extent.c) return;
  TAILFUSE_UNROLL
  for (int i = 0; i < kLayout.depth * kLayout.rows; i += kStages ? Staged::kRows : 1) {
    const Slot row{0, i / kLayout.rows, i % kLayout.rows, 0};
    const Coordinates<kLayout> at(place, row);
    if (!at.kWraps && (at.d >= kView.extent.d || at.h >= kView.extent.h)) continue;
    if constexpr (kStages) {
      Staged::run(args, place, value, row);
    } else {
      store_directly<kLayout, kView>(args, place, value, row);
    }
  }
}

// One number for each channel of the tile, in a tensor whose spatial axes count tiles.
template <View kView, class Value>
TAILFUSE_INLINE void store_partials(const Arguments& args, const Place& place,
                                    const Value& partials) {
  const int c = lane_index() % 4;
  if (c < 2 && place.channel(c) < kView.extent.c && place.d < kView.extent.d &&
      place.h < kView.extent.h && place.w < kView.extent.w) {
    write(address<kView>(args, place.sample, place.channel(c), place.d, place.h, place.w),
          select(c == 0, partials(Slot{0, 0, 0, 0}), partials(Slot{1, 0, 0, 0})).value);
  }
}

}  // namespace tailfuse::cuda
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
