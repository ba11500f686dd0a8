// The two ways to multiply cells in shared memory. Both leave element (row, column) of a product in
// warp row / 16, lane 4 (row % 8) + column % 8 / 2, register 4 (column / 8) + 2 (row / 8 % 2) +
// column % 2.
#pragma once

#include "cuda/kernels/basics.h"

namespace tailfuse::cuda {

// Rows of two cells. The first ones are adjacent from `cell` on, and each second one lies `gap`
// later. Both count cells, as descriptors do, so that a tap's descriptor costs one addition.
struct Operand {
  unsigned cell;
  unsigned gap;

  TAILFUSE_INLINE Operand moved(unsigned cells) const { return {cell + cells, gap}; }
};

template <Core kCore>
struct TensorCore;

template <>
struct TensorCore<Core::wgmma> {
  // K-major and unswizzled: the start, the step between cells of a row, and the step between blocks
  // of eight rows, each in units of 16 bytes. Addresses fit the 14 bits of their field.
  static TAILFUSE_INLINE Long descriptor(Operand x) {
    constexpr Long kBlockStep = 8;
    return (kBlockStep << 32) | (x.cell + (x.gap << 16));
  }

  template <bool kBfloat, int kRegisters>
  static TAILFUSE_INLINE void multiply(float (&sums)[kRegisters], Operand a, Operand b) {
    ptx::wgmma<kBfloat>(sums, descriptor(a), descriptor(b));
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
  template <bool kBfloat, int kRegisters>
  static TAILFUSE_INLINE void multiply(float (&sums)[kRegisters], Operand a, Operand b) {
    const int lane = lane_index();
    const int first_row = ptx::thread_index() % kWarpgroup / kWarp * 16;
    unsigned left[4];
    ptx::load_blocks((a.cell + first_row + lane % 16 + lane / 16 * a.gap) * kCellBytes, left);
    TAILFUSE_UNROLL
    for (int j = 0; j < kRegisters / 4; ++j) {
      unsigned right[2];
      ptx::load_blocks((b.cell + 8 * j + lane % 8 + lane / 8 % 2 * b.gap) * kCellBytes, right);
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
    for (int i = member * kCellBytes; i < bytes; i += threads * kCellBytes)
      ptx::copy_cell_async(to + i, from + i);
    ptx::barrier_track_copies(barrier);
  }
  // These copies belong to their thread, which should outlast them.
  static TAILFUSE_INLINE void finish_copies() { ptx::wait_for_copies(); }
};

// One step along the contracted axis. The low parts of split operands lie `a_low` and `b_low`
// cells on; the product of the two is below 2^-16 of the whole, and is left out.
template <Pipeline kPipe, int kRegisters>
TAILFUSE_INLINE void multiply_step(float (&sums)[kRegisters], Operand a, unsigned a_low, Operand b,
                                   unsigned b_low) {
  using Unit = TensorCore<kPipe.core>;
  constexpr bool kSplit = kPipe.rounding == Rounding::none;
  if constexpr (kSplit) {
    Unit::template multiply<true>(sums, a.moved(a_low), b);
    Unit::template multiply<true>(sums, a, b.moved(b_low));
  }
  Unit::template multiply<kSplit>(sums, a, b);
}

}  // namespace tailfuse::cuda
