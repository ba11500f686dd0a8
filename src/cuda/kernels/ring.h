// The shared memory of a tensor-core kernel, and the barriers that hand its stages back and forth.
#pragma once

#include "cuda/kernels/cores.h"

namespace tailfuse::cuda {

// The chunks of all of a block's tiles pass through the ring in order, and are numbered so.
template <Pipeline kPipe>
class Ring {
 public:
  TAILFUSE_INLINE Ring() : base_(ptx::shared_base()) {}

  TAILFUSE_INLINE void initialise() const {
    if (ptx::thread_index() == 0) {
      for (int stage = 0; stage < kPipe.stages; ++stage) {
        ptx::barrier_init(full(stage), kPipe.team_warps);
        ptx::barrier_init(empty(stage), kPipe.alternate ? 4 : 4 * kPipe.consumers);
      }
      for (int consumer = 0; consumer < kPipe.consumers; ++consumer)
        ptx::barrier_init(turn(consumer), 4);
      ptx::barrier_init(resident_barrier(), 4);
      TensorCore<kPipe.core>::publish();
    }
    ptx::sync_block();
  }

  // For the calling warp, and all that its lanes have done so far.
  static TAILFUSE_INLINE void arrive(unsigned barrier) {
    ptx::sync_warp();
    if (lane_index() == 0) ptx::barrier_arrive(barrier);
  }

  TAILFUSE_INLINE void wait_full(unsigned chunk) const {
    ptx::barrier_wait(full(chunk), chunk / kPipe.stages % 2);
  }
  TAILFUSE_INLINE void wait_empty(unsigned chunk) const {
    ptx::barrier_wait(empty(chunk), (chunk / kPipe.stages + 1) % 2);
  }

  TAILFUSE_INLINE unsigned full(unsigned chunk) const { return barrier(chunk % kPipe.stages); }
  TAILFUSE_INLINE unsigned empty(unsigned chunk) const {
    return barrier(kMostStages + chunk % kPipe.stages);
  }
  TAILFUSE_INLINE unsigned turn(int consumer) const { return barrier(2 * kMostStages + consumer); }
  TAILFUSE_INLINE unsigned resident_barrier() const { return barrier(2 * kMostStages + 2); }

  // A float that the loader of a convolution leaves with each chunk. It is 1, or else the negated
  // scale of a chunk that did not fit 16 bits as it was, and that may hold Inf or NaN.
  TAILFUSE_INLINE unsigned label(unsigned chunk) const {
    return barrier(2 * kMostStages + 4 + chunk % kPipe.stages);
  }

  // See TileQueue.
  TAILFUSE_INLINE unsigned ticket(unsigned round) const {
    return barrier(3 * kMostStages + 4) + 4 * (round % kMostTickets);
  }

  TAILFUSE_INLINE unsigned staging(int warp) const {
    return base_ + kBarrierBytes + warp * kPipe.staging_bytes;
  }
  TAILFUSE_INLINE unsigned resident() const { return base_ + kResidentOffset; }
  TAILFUSE_INLINE unsigned stage(unsigned chunk) const {
    return base_ + kRingOffset + chunk % kPipe.stages * kPipe.stage_bytes;
  }

  // The same two, as tensor cores count.
  TAILFUSE_INLINE unsigned resident_packet() const {
    return packet_at(base_) + kResidentOffset / kPacketBytes;
  }
  TAILFUSE_INLINE unsigned stage_packet(unsigned chunk) const {
    return packet_at(base_) + kRingOffset / kPacketBytes +
           chunk % kPipe.stages * (kPipe.stage_bytes / kPacketBytes);
  }

 private:
  static constexpr int kResidentOffset = kPipe.resident_offset();
  static constexpr int kRingOffset = kPipe.ring_offset();

  TAILFUSE_INLINE unsigned barrier(unsigned number) const { return base_ + 8 * number; }

  unsigned base_;
};

// One chunk of one tile, as a team of the loader sees it.
struct Delivery {
  int tile;
  int chunk;
  unsigned stage;
  unsigned barrier;
  unsigned label;
  int member;  // This thread's number in the team.
  bool first_lap;
};

}  // namespace tailfuse::cuda
