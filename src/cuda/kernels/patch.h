// One warp's way from a convolution's input to the packets of one stage.
#pragma once

#include "cuda/kernels/fetched.h"
#include "cuda/kernels/tail.h"

// Offsets within a tile are 32-bit on purpose, for a GPU multiplies those faster.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)
namespace tailfuse::cuda {

// Where a tile lies. Tiles that wrap have only the last.
struct TilePosition {
  Band band;
  int w;
};

// The lanes take the patch's items in rounds. An item is one packet, or two neighbours that are
// loaded together. What an item adds to the tile's address and coordinates is the same for all
// tiles, so the compiler works it out once. A band is `kPlanes` by `kRows` outputs from the next.
template <Pipeline kPipe, Convolution kConv, Layout kLayout, Patch kPatch, int kTilesAcross,
          int kPlanes, int kRows>
class PatchLoader {
 public:
  TAILFUSE_INLINE PatchLoader(const Arguments& args, const TilePosition& tile, int chunk,
                              unsigned stage)
      : args_(args), tile_(tile), first_channel_(chunk * kPatch.octets * kOctet), stage_(stage) {}

  // Calls acquire() once its first loads are under way. Returns the chunk's label; see Ring.
  template <class Acquire>
  TAILFUSE_INLINE float fill(Acquire acquire) const {
    unsigned largest = 0;
    const auto fill_batch = [&](int batch) TAILFUSE_INLINE_LAMBDA {
      Batch values;
      fetch(batch, values);
      if (batch == 0) acquire();
      deliver(batch, values, 1, largest);
      ptx::sync_warp();  // Or the compiler starts the next batch, and runs out of registers.
    };
    if constexpr (kRounds <= kKeptOffsets && kWrapPitch == 0) {
      TAILFUSE_UNROLL
      for (int batch = 0; batch < kBatches; ++batch) fill_batch(batch);
    } else {
      TAILFUSE_ROLLED
      for (int batch = 0; batch < kBatches; ++batch) fill_batch(batch);
    }
    if constexpr (kPipe.is_native()) return 1;
    largest = ptx::warp_max(most(largest >> 16, largest & 0xFFFF));
    if (is_in_range<kPipe.split>(largest)) return 1;
    ptx::rarely<Rare::scaled>();
    if constexpr (!kPipe.scales()) {
      return -1;
    } else {
      return refill(largest == 0);
    }
  }

  // Where a tile has whole rows, their padding is always in the same packets, which are left alone
  // after this. So are the blanks.
  TAILFUSE_INLINE void clear_margins() const {
    if constexpr (kPatch.blanks > 0) {
      ptx::rarely<Rare::first_lap>();
      TAILFUSE_ROLLED
      for (int packet = lane_index(); packet < kPatch.blanks; packet += kWarp)
        ptx::store_shared(stage_ + (kPackets + packet) * kPacketBytes, Packet{});
    }
    if constexpr (kEnd - kBegin < kPatch.pitch) {
      ptx::rarely<Rare::first_lap>();
      TAILFUSE_ROLLED
      for (int packet = lane_index(); packet < kPackets * kParts; packet += kWarp) {
        if (packet % kPatch.pitch < kBegin || packet % kPatch.pitch >= kEnd)
          ptx::store_shared(stage_ + packet * kPacketBytes, Packet{});
      }
    }
  }

 private:
  static constexpr int kStep = kConv.column_step();
  static constexpr int kColumnPhases = kLayout.run / 2;
  static constexpr int kWrapPitch = kLayout.wrap.pitch / kColumnPhases;
  static constexpr bool kAlongChannels =
      kConv.x.aligned && kConv.x.stride.c == 1 && kConv.x.extent.c % kOctet == 0 &&
      (kConv.x.stride.n | kConv.x.stride.d | kConv.x.stride.h | kConv.x.stride.w) %
              kConv.x.widest_load() ==
          0;
  static constexpr int kAtOnce = kAlongChannels ? kConv.x.widest_load() : 1;
  static constexpr int kWidth = kConv.x.aligned && kConv.has_column_pairs() ? 2 : 1;
  // The columns of the patch that are loaded.
  static constexpr bool kWholeRows = kTilesAcross == 1 && kWrapPitch == 0 && kStep == 1 &&
                                     kPatch.first_column <= 0 &&
                                     kPatch.first_column + kPatch.pitch > 0;
  static constexpr int kBegin = kWholeRows ? -kPatch.first_column : 0;
  static constexpr int kEnd =
      kWholeRows ? least<Long>(kPatch.pitch, kBegin + kConv.width.input) : kPatch.pitch;
  static constexpr int kAcross = (kEnd - kBegin) / kWidth;
  static constexpr int kParts = kPipe.parts();
  static constexpr int kPackets = kPatch.packets();
  static constexpr int kItems = kPackets / kPatch.pitch * kAcross;
  // A batch is the rounds whose loads are in flight together: as many as the registers hold.
  static constexpr int kRounds = blocks_of(kItems, kWarp);
  static constexpr int kBatches = blocks_of(kRounds * kWidth, kBatchPackets);
  static constexpr int kBatch = blocks_of(kRounds, kBatches);
  static constexpr Format kFormat = kConv.x.format;
  using Octets = Fetched<kFormat, kOctet, kAtOnce, kWidth>;
  using Batch = Octets[kBatch];

  static_assert(kWidth == 1 || (kPatch.first_column | kPatch.pitch | kWrapPitch) % 2 == 0);

  struct Item {
    TAILFUSE_INLINE Item(int batch, int round) {
      const unsigned first = (batch * kBatch + round) * kWarp;
      const unsigned number = first + lane_index();
      exists = first + kWarp <= kItems || number < kItems;
      octet = (kAlongChannels ? number : number / kAcross) % kPatch.octets;
      column = (kAlongChannels ? number / kPatch.octets : number) % kAcross * kWidth + kBegin;
      line = number / (kAcross * kPatch.octets);
      packet = kAlongChannels || kAcross * kWidth < kPatch.pitch
                   ? (line * kPatch.octets + octet) * kPatch.pitch + column
                   : number * kWidth;
    }

    bool exists;
    unsigned line, octet, column, packet;
  };

  // How far the input moves while the output moves by `outputs`.
  template <Slide kSlide>
  static TAILFUSE_INLINE constexpr int advance(int outputs) {
    return static_cast<int>(kSlide.transposed ? outputs / kSlide.stride : outputs * kSlide.stride);
  }

  // Whether an axis and the patch along it are one element long, as depth is in two dimensions.
  template <Slide kSlide>
  static TAILFUSE_INLINE constexpr bool is_single(int first, int count) {
    return kSlide.input == 1 && kSlide.output == 1 && first == 0 && count == 1;
  }

  TAILFUSE_INLINE void fetch(const Item& item, Octets& values) const {
    Band band = tile_.band;
    int first_column = tile_.w * kPipe.columns;
    unsigned column = item.column;
    if constexpr (kWrapPitch > 0) {
      column += first_column;
      band = band_at<kLayout.wrap.planes, kLayout.wrap.rows>(column / kWrapPitch);
      column %= kWrapPitch;
      first_column = 0;
    }
    const int d = band.d * advance<kConv.d>(kPlanes) + kPatch.first_plane;
    const int h = band.h * advance<kConv.h>(kRows) + kPatch.first_row;
    const int w = first_column * kStep + kPatch.first_column;
    const unsigned channel = item.octet * kOctet;
    const unsigned z = kPatch.planes == 1 ? 0 : item.line / kPatch.phases / kPatch.rows;
    const unsigned y = item.line / kPatch.phases % kPatch.rows;
    const unsigned x = column * kStep + item.line % kPatch.phases;
    constexpr bool kWholeChunks = kConv.x.extent.c % (kPatch.octets * kOctet) == 0;
    const int channels = static_cast<int>(kConv.x.extent.c - first_channel_ - channel);
    // A negative coordinate wraps around, and so fails the test against its extent.
    const bool inside =
        item.exists && (kWrapPitch == 0 || band.sample < kConv.x.extent.n) &&
        (is_single<kConv.d>(kPatch.first_plane, kPatch.planes) || d + z < kConv.d.input) &&
        h + y < kConv.h.input && (kWholeRows || w + x < kConv.width.input);
    const auto* const from =
        ptx::opaque(address<kConv.x>(args_, band.sample, first_channel_, d, h, w)) +
        offset(channel, z, y, x);
    values.clear();
    TAILFUSE_UNROLL
    for (int i = 0; i < kOctet; i += kAtOnce) {
      if (!inside || (!kWholeChunks && i >= channels)) continue;
      values.template load<false>(i, from + i * kConv.x.stride.c);
    }
  }

  // In 32 bits wherever a sample allows it.
  static TAILFUSE_INLINE auto offset(unsigned c, unsigned z, unsigned y, unsigned x) {
    constexpr Axes kStride = kConv.x.stride;
    constexpr auto reach = [](Long count, Long stride) { return count * most(stride, -stride); };
    const Long exact = c * kStride.c + z * kStride.d + y * kStride.h + x * kStride.w;
    if constexpr (reach(kPatch.octets * kOctet, kStride.c) + reach(kPatch.planes, kStride.d) +
                      reach(kPatch.rows, kStride.h) +
                      reach((kPatch.pitch + kWrapPitch) * kStep, kStride.w) <
                  0x7FFFFFFF) {
      return static_cast<int>(ptx::opaque(static_cast<unsigned>(exact)));
    } else {
      return exact;
    }
  }

  TAILFUSE_INLINE void fetch(int batch, Batch& values) const {
    TAILFUSE_UNROLL
    for (int round = 0; round < kBatch; ++round) fetch(Item(batch, round), values[round]);
  }

  TAILFUSE_INLINE void deliver(int batch, const Batch& values, float factor,
                               unsigned& largest) const {
    TAILFUSE_UNROLL
    for (int i = 0; i < kBatch * kWidth; ++i) {
      const Item item(batch, i / kWidth);
      values[i / kWidth].template deliver<kPipe>(
          i % kWidth, factor, [&](int part, const Packet& packet) {
            TAILFUSE_UNROLL
            for (const unsigned pair : packet.pairs) {
              if (part == 0 && !kPipe.is_native())
                largest = ptx::widen_range<kPipe.split>(largest, pair);
            }
            if (item.exists)
              ptx::store_shared(
                  stage_ + (part * kPackets + item.packet + i % kWidth) * kPacketBytes, packet);
          });
    }
  }

  // Fills the stage again, with the scale that suits its largest finite value.
  TAILFUSE_INLINE float refill(bool became_zeros) const {
    Batch values;
    unsigned largest = 0;
    TAILFUSE_ROLLED
    for (int batch = 0; batch < kBatches; ++batch) {
      fetch(batch, values);
      TAILFUSE_UNROLL
      for (int i = 0; i < kBatch * kWidth * kOctet; ++i) {
        const float x = values[i / kOctet / kWidth].at(i / kOctet % kWidth, i % kOctet);
        largest = most(largest, magnitude(finite_or_zero(x)));
      }
    }
    largest = ptx::warp_max(largest);
    if (became_zeros && largest == 0) return 1;
    const float scale = chunk_scale(largest);
    const float factor = inverse_scale(scale);
    TAILFUSE_ROLLED
    for (int batch = 0; batch < kBatches; ++batch) {
      fetch(batch, values);
      deliver(batch, values, factor, largest);
    }
    return is_finite(scale) ? -scale : -1;
  }

  const Arguments& args_;
  TilePosition tile_;
  int first_channel_;
  unsigned stage_;
};

}  // namespace tailfuse::cuda
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
