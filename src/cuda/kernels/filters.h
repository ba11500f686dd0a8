// A convolution's weights, packed into the bytes that tensor cores read.
#pragma once

#include "cuda/kernels/operands.h"

// Offsets within a tile are 32-bit on purpose, for a GPU multiplies those faster.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)
namespace tailfuse::cuda {

// They are [block of 64 channels][phase][chunk][step][part][half][channel] packets, and then a
// scale for each channel.
template <Pipeline kPipe, Convolution kConv, int kOctets, class... Phases>
class PackedFilters {
 public:
  static constexpr int kBlocks = blocks_of(kConv.w.extent.n, kTileRows);

  template <class P>
  static constexpr int kChunkBytes = P::steps * kPipe.parts() * kStepBytes;

  template <class P>
  static TAILFUSE_INLINE char* chunk(const Arguments& args, int block, int number) {
    return slot<char>(args, kPackedWeights) + block * kBlockBytes +
           (Long{P::first_step} * kPipe.chunks + Long{number} * P::steps) * kParts * kStepBytes;
  }

  static TAILFUSE_INLINE float* scales(const Arguments& args) {
    return slot(args, kPackedWeights) + kBlocks * kBlockBytes / 4;
  }

  // One block for each channel. `halves` has a tap and an octet for each half of each step, and a
  // negative tap where a step has only one.
  static TAILFUSE_INLINE void pack(const Arguments& args, const int* halves) {
    const int channel = ptx::block_index();
    unsigned largest = 0;
    for (int i = ptx::thread_index(); i < kTaps * kConv.w.extent.c; i += kPlainBlock)
      largest = most(largest, magnitude(weight(args, channel, i / kTaps, i % kTaps)));
    const float scale = row_scale<!kPipe.scales()>(block_max(largest));
    if (ptx::thread_index() == 0) ptx::store(scales(args) + channel, scale);
    (pack_phase<Phases>(args, halves, channel, inverse_scale(scale)), ...);
  }

 private:
  static constexpr int kParts = kPipe.parts();
  static constexpr int kTaps = kConv.d.kernel * kConv.h.kernel * kConv.width.kernel;
  static constexpr Long kBlockBytes =
      Long{(Phases::steps + ...)} * kPipe.chunks * kParts * kStepBytes;

  static TAILFUSE_INLINE unsigned block_max(unsigned x) {
    const float own = ptx::from_bits(ptx::warp_max(x));
    if (lane_index() == 0)
      ptx::store_shared<1>(ptx::shared_base() + 4 * (ptx::thread_index() / kWarp), {own});
    ptx::sync_block();
    return ptx::warp_max(ptx::to_bits(
        ptx::load_shared(ptx::shared_base() + 4 * (lane_index() % (kPlainBlock / kWarp)))));
  }

  static TAILFUSE_INLINE float weight(const Arguments& args, int channel, int input, int tap) {
    if (channel >= kConv.w.extent.n || input >= kConv.w.extent.c || tap < 0) return 0;
    const int row = tap / kConv.width.kernel;
    const float x = read_constant(address<kConv.w>(args, channel, input, row / kConv.h.kernel,
                                                   row % kConv.h.kernel, tap % kConv.width.kernel));
    return kPipe.is_native() ? rounded<kPipe.rounding>(x) : x;  // It may become Inf.
  }

  template <class P>
  static TAILFUSE_INLINE void pack_phase(const Arguments& args, const int* halves, int channel,
                                         float factor) {
    constexpr int kHalves = most(2 * P::steps, 1);
    for (int i = ptx::thread_index(); i < kPipe.chunks * 2 * P::steps; i += kPlainBlock) {
      const int number = i / kHalves;
      const int half = i % kHalves;
      const int* const entry = halves + 2 * (2 * P::first_step + half);
      float values[kOctet];
      TAILFUSE_UNROLL
      for (int k = 0; k < kOctet; ++k) {
        const int input = (number * kOctets + entry[1]) * kOctet + k;
        values[k] = weight(args, channel, input, entry[0]) * factor;
      }
      Packet* const step = reinterpret_cast<Packet*>(chunk<P>(args, channel / kTileRows, number)) +
                           half / 2 * kParts * 2 * kTileRows;
      convert<kPipe>(values, [&](int part, const Packet& packet) {
        ptx::store(step + (2 * part + half % 2) * kTileRows + channel % kTileRows, packet);
      });
    }
  }
};

}  // namespace tailfuse::cuda
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
