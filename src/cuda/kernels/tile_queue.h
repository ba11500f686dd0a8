// Which of a convolution's tiles a block takes.
#pragma once

#include "cuda/kernels/ring.h"

namespace tailfuse::cuda {

// A group of blocks shares the tiles of one phase and block of channels, and this is number `block`
// of `blocks`. A block numbers its own from 0, and takes the group's in turn with the others.
//
// In a long kernel, faster blocks would so get far ahead. Their neighbours would then no longer
// find the input that they share in the cache, nor the other part of a sector that both write. So
// if it `kDraws`, a block draws tickets from the group's counter, each for a round of tiles: one
// for each consumer. Only its first rounds are fixed.
//
// A ticket needs no barrier of its own. It is drawn so far ahead that the ring's barriers lie
// between the consumer that writes it and all who read it.
template <Pipeline kPipe, bool kDraws>
class TileQueue {
 public:
  TileQueue() = default;
  TAILFUSE_INLINE TileQueue(int group, int block, int blocks)
      : group_(group), block_(block), blocks_(blocks) {}

  // Among the group's. It grows with `tile`, and goes on past the group's last.
  TAILFUSE_INLINE unsigned number(unsigned tile) const {
    if constexpr (!kDraws) return block_ + tile * blocks_;
    const unsigned round = tile / kPipe.consumers;
    unsigned ticket = block_ + round * blocks_;
    if (round >= kAhead) ticket = ptx::shuffle(ptx::to_bits(ptx::load_shared(place_of(round))), 0);
    return ticket * kPipe.consumers + tile % kPipe.consumers;
  }

  // For consumers. The ticket is on its way while `tail` runs.
  template <class Tail>
  TAILFUSE_INLINE void draw_during(const Arguments& args, unsigned tile, Tail tail) const {
    const bool draws = kDraws && ptx::thread_index() == 0;
    const unsigned ticket = draws ? ptx::count_up(slot<unsigned>(args, kTickets) + group_) : 0;
    tail();
    if (draws) {
      ptx::store_shared<1>(place_of(tile / kPipe.consumers + kAhead),
                           {ptx::from_bits(ticket + kAhead * blocks_)});
    }
  }

 private:
  // In rounds. The loader starts on a chunk once that which is `stages + teams` earlier is done.
  // The writer's fellow warps hear of it only when they have had their turn in the second round.
  static constexpr unsigned kAhead =
      most<int>(blocks_of(kPipe.stages + kPipe.teams, Long{kPipe.chunks} * kPipe.consumers) + 1, 3);
  static_assert(kAhead + 3 <= kMostTickets);

  static TAILFUSE_INLINE unsigned place_of(unsigned round) { return Ring<kPipe>().ticket(round); }

  int group_ = 0;
  int block_ = 0;
  int blocks_ = 1;
};

}  // namespace tailfuse::cuda
