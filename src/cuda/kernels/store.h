// From a tile's registers to global memory.
#pragma once

#include "cuda/kernels/tail.h"

namespace tailfuse::cuda {

// Each lane writes its own elements, which suits channels-last tensors and single columns.
template <Layout kLayout, View kView, class Value>
TAILFUSE_INLINE void store_directly(const Arguments& args, const Place& place, const Value& value,
                                    Slot row) {
  constexpr int kSlots = kView.extent.w == 1 ? 1 : kLayout.slots();
  TAILFUSE_UNROLL
  for (int i = 0; i < 2 * kSlots; ++i) {
    const Slot s{i % 2, row.z, row.y, i / 2};
    const Coordinates<kLayout> at(place, s);
    const float result = value(s).value;
    if (lane_index() % kLayout.copies == 0 && at.c < kView.extent.c && at.w < kView.extent.w)
      ptx::store(address<kView>(args, place.sample, at.c, at.d, at.h, at.w), result);
  }
}

// A warp's lanes hold short runs of eight channels. `kGroups` groups of columns pass through shared
// memory, so that adjacent lanes write adjacent floats at any row pitch.
template <Layout kLayout, View kView, int kFirstGroup, int kGroups, class Value>
TAILFUSE_INLINE void store_piece(const Arguments& args, const Place& place, const Value& value,
                                 Slot row) {
  using At = Coordinates<kLayout>;
  constexpr int kColumns = kGroups * At::kGroupColumns;
  constexpr int kVector = kLayout.run % 4 == 0 ? 4 : kLayout.run % 2 == 0 ? 2 : 1;
  constexpr int kPitch = kStagedColumns + 4 * kVector;  // Keeps the channels in different banks.

  TAILFUSE_UNROLL
  for (int x = 0; x < kGroups * kLayout.run; x += kVector) {
    float run[kVector];
    TAILFUSE_UNROLL
    for (int i = 0; i < kVector; ++i)
      run[i] = value(Slot{row.c, row.z, row.y, kFirstGroup * kLayout.run + x + i}).value;
    if (lane_index() % kLayout.copies == 0)
      ptx::store_shared(place.staging + 4 * (lane_index() / 4 * kPitch + At::column(x)), run);
  }
  ptx::sync_warp();

  constexpr int kLanes = kColumns > 16 ? 32 : kColumns > 8 ? 16 : 8;  // For each channel.
  const int own_channel = lane_index() / kLanes;
  const int own_column = lane_index() % kLanes;
  const At at(place, row);
  const int channel = place.first_channel + 8 * row.c + own_channel;
  const int column = place.w * At::kColumns + kFirstGroup * At::kGroupColumns + own_column;
  float* const to = address<kView>(args, place.sample, channel, at.d, at.h, column);
  const unsigned from = place.staging + 4 * (own_channel * kPitch + own_column);
  TAILFUSE_UNROLL
  for (int x = 0; x < kColumns; x += kLanes) {
    if (own_column + x >= kColumns || column + x >= kView.extent.w) continue;
    TAILFUSE_UNROLL
    for (int c = 0; c < 8; c += kWarp / kLanes) {
      if (kView.extent.c % 16 == 0 || channel + c < kView.extent.c)
        ptx::store(to + c * kView.stride.c + x, ptx::load_shared(from + 4 * (c * kPitch + x)));
    }
  }
  ptx::sync_warp();
}

// Both channels of a piece go together, so what they load along the row is soon done with.
template <Layout kLayout, View kView, int kFirstGroup = 0, class Value>
TAILFUSE_INLINE void store_staged(const Arguments& args, const Place& place, const Value& value,
                                  Slot row) {
  constexpr int kGroups =
      least(kStagedColumns / kLayout.group_columns(), kLayout.groups - kFirstGroup);
  TAILFUSE_UNROLL
  for (int c = 0; c < 2; ++c)
    store_piece<kLayout, kView, kFirstGroup, kGroups>(args, place, value, {c, row.z, row.y, 0});
  if constexpr (kFirstGroup + kGroups < kLayout.groups)
    store_staged<kLayout, kView, kFirstGroup + kGroups>(args, place, value, row);
}

template <Layout kLayout, View kView, class Value>
TAILFUSE_INLINE void store(const Arguments& args, const Place& place, const Value& value) {
  if (place.first_channel >= kView.extent.c) return;
  TAILFUSE_UNROLL
  for (int i = 0; i < kLayout.depth * kLayout.rows; ++i) {
    const Slot row{0, i / kLayout.rows, i % kLayout.rows, 0};
    const Coordinates<kLayout> at(place, row);
    if (at.d >= kView.extent.d || at.h >= kView.extent.h) continue;
    if constexpr (kView.stride.w == 1 && kView.extent.w > 1 &&
                  kLayout.group_columns() <= kStagedColumns) {
      store_staged<kLayout, kView>(args, place, value, row);
    } else {
      store_directly<kLayout, kView>(args, place, value, row);
    }
  }
}

// One number for each channel of the tile, in a tensor whose spatial axes count tiles.
template <View kView>
TAILFUSE_INLINE void store_partials(const Arguments& args, const Place& place,
                                    const PerChannel& partials) {
  const int c = lane_index() % 4;
  if (c < 2 && place.channel(c) < kView.extent.c && place.d < kView.extent.d &&
      place.h < kView.extent.h && place.w < kView.extent.w) {
    ptx::store(address<kView>(args, place.sample, place.channel(c), place.d, place.h, place.w),
               select(c == 0, partials.values[0], partials.values[1]).value);
  }
}

}  // namespace tailfuse::cuda
