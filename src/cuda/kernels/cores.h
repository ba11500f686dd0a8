// The two ways to multiply packets in shared memory. Both leave element (row, column) of a product
// in warp row / 16, lane 4 (row % 8) + column % 8 / 2, register 4 (column / 8) + 2 (row / 8 % 2) +
// column % 2.
#pragma once

#include "cuda/kernels/basics.h"

namespace tailfuse::cuda {

// Rows of two packets. The first ones are adjacent from `packet` on, and each second one lies `gap`
// later. Both count packets, as descriptors do, so that a tap's descriptor costs one addition.
struct Operand {
  unsigned packet;
  unsigned gap;

  TAILFUSE_INLINE Operand moved(unsigned packets) const { return {packet + packets, gap}; }
};

// Shared addresses may have high bits that name the block, and a descriptor has 14 bits for a
// packet.
TAILFUSE_INLINE unsigned packet_at(unsigned address) { return address / kPacketBytes & 0x3FFF; }

template <Core kCore>
struct TensorCore;

template <>
struct TensorCore<Core::wgmma> {
  // K-major and unswizzled: the start, the step between packets of a row, and the step between
  // blocks of eight rows, each in units of 16 bytes.
  static TAILFUSE_INLINE Long descriptor(Operand x) {
    constexpr Long kBlockStep = 8;
    return (kBlockStep << 32) | (x.packet + (x.gap << 16));
  }

  template <bool kBfloat, int kRegisters>
  static TAILFUSE_INLINE void multiply(float (&sums)[kRegisters], Operand a, Operand b, bool adds) {
    ptx::wgmma<kBfloat>(sums, descriptor(a), descriptor(b), adds);
  }

  static TAILFUSE_INLINE void begin() { ptx::wgmma_fence(); }
  static TAILFUSE_INLINE void commit() { ptx::wgmma_commit(); }
  template <int kStillRunning>
  static TAILFUSE_INLINE void wait() {
    ptx::wgmma_wait<kStillRunning>();
  }
  static TAILFUSE_INLINE void publish() { ptx::fence_async_proxy(); }

  // Called by `threads` threads, of which this is number `member`.
  static TAILFUSE_INLINE void copy(unsigned to, const char* from, int bytes, unsigned barrier,
                                   int member, int /*threads*/) {
    if (member == 0) ptx::copy_bulk_async(to, from, bytes, barrier);
  }
  static TAILFUSE_INLINE void finish_copies() {}
};

template <>
struct TensorCore<Core::mma> {
  // It always adds.
  template <bool kBfloat, int kRegisters>
  static TAILFUSE_INLINE void multiply(float (&sums)[kRegisters], Operand a, Operand b,
                                       bool /*adds*/) {
    const int lane = lane_index();
    const unsigned window = ptx::shared_base() - packet_at(ptx::shared_base()) * kPacketBytes;
    const int first_row = ptx::thread_index() % kWarpgroup / kWarp * 16;
    unsigned left[4];
    ptx::load_blocks(window + (a.packet + first_row + lane % 16 + lane / 16 * a.gap) * kPacketBytes,
                     left);
    TAILFUSE_UNROLL
    for (int j = 0; j < kRegisters / 4; ++j) {
      unsigned right[2];
      ptx::load_blocks(window + (b.packet + 8 * j + lane % 8 + lane / 8 % 2 * b.gap) * kPacketBytes,
                       right);
      ptx::mma<kBfloat>(sums + 4 * j, left, right);
    }
  }

  // Its products are synchronous, and read shared memory as ordinary loads do.
  static TAILFUSE_INLINE void begin() {}
  static TAILFUSE_INLINE void commit() {}
  template <int kStillRunning>
  static TAILFUSE_INLINE void wait() {}
  static TAILFUSE_INLINE void publish() {}

  static TAILFUSE_INLINE void copy(unsigned to, const char* from, int bytes, unsigned barrier,
                                   int member, int threads) {
    for (int i = member * kPacketBytes; i < bytes; i += threads * kPacketBytes)
      ptx::copy_packet_async(to + i, from + i);
    ptx::barrier_track_copies(barrier);
  }
  // These copies belong to their thread, which should outlast them.
  static TAILFUSE_INLINE void finish_copies() { ptx::wait_for_copies(); }
};

// One step along the contracted axis. The low parts of split operands lie `a_low` and `b_low`
// packets on; the product of the two is below 2^-16 of the whole, and is left out.
template <Pipeline kPipe, int kRegisters>
TAILFUSE_INLINE void multiply_step(float (&sums)[kRegisters], Operand a, unsigned a_low, Operand b,
                                   unsigned b_low, bool adds) {
  using Unit = TensorCore<kPipe.core>;
  if constexpr (kPipe.split) {
    Unit::template multiply<true>(sums, a.moved(a_low), b, adds);
    Unit::template multiply<true>(sums, a, b.moved(b_low), true);
  }
  Unit::template multiply<kPipe.takes_bfloat()>(sums, a, b, kPipe.split || adds);
}

}  // namespace tailfuse::cuda
