// The skeleton of a tensor-core kernel. Blocks are persistent. One warpgroup fills a ring of stages
// in shared memory; the others multiply what it brings and run the tail.
//
// A Layer says what is multiplied:
//   tiles(), place(tile, consumer)   this block's tiles, numbered from 0
//   with_phase(action)               calls action(phase), with a constant for this block's phase
//   load_resident, fill, multiply    the operands' way into the ring and out of it
//   run_tail<Tail>                   scales the sums and hands them over
//   must_redo, multiply_plainly      for tiles whose operands tensor cores cannot take
#pragma once

#include "cuda/kernels/cores.h"
#include "cuda/kernels/tail.h"

// Offsets within a tile are 32-bit on purpose, for a GPU multiplies those faster.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)
namespace tailfuse::cuda {

template <Pipeline kPipe>
struct Sums {
  static constexpr int kRegisters = kPipe.columns / 2;

  // Calls visit(register, its number).
  template <class Visit>
  TAILFUSE_INLINE void for_each(Visit visit) {
    TAILFUSE_UNROLL
    for (int i = 0; i < kPipe.sets * kRegisters; ++i)
      visit(sets[i / kRegisters][i % kRegisters], i);
  }
  TAILFUSE_INLINE void clear() {
    for_each([](float& sum, int) { sum = 0; });
  }
  TAILFUSE_INLINE void pin() {
    if constexpr (kPipe.core == Core::wgmma) for_each([](float& sum, int) { ptx::pin(sum); });
  }

  // Each plane, row and column phase of a tile has its own set.
  template <Layout kLayout>
  TAILFUSE_INLINE float at(Slot s) const {
    constexpr int kPhases = kLayout.run / 2;
    return sets[(s.z * kLayout.rows + s.y) * kPhases + s.x % kPhases]
               [s.x / kLayout.run * 4 + 2 * s.c + s.x % kLayout.run / kPhases];
  }

  float sets[kPipe.sets][kRegisters];
};

// A wide tile may be several of the tail's, side by side. The loop over them stays rolled, or the
// compiler would interleave them all and run out of registers, so each moves down in its turn.
template <Pipeline kPipe, Layout kLayout, class Tail>
TAILFUSE_INLINE void run_tail_in_pieces(const Arguments& args, Place place, Sums<kPipe>& sums) {
  constexpr int kPieceRegisters = 4 * kLayout.groups;
  constexpr int kPieces = Sums<kPipe>::kRegisters / kPieceRegisters;
  place.w *= kPieces;
  TAILFUSE_ROLLED
  for (int piece = 0; piece < kPieces; ++piece, ++place.w) {
    Tail::run(args, place, [&](Slot s) -> Real { return sums.template at<kLayout>(s); });
    TAILFUSE_UNROLL
    for (int i = 0; i < (kPieces - 1) * kPieceRegisters; ++i)
      sums.sets[0][i] = sums.sets[0][i + kPieceRegisters];
  }
}

// The chunks of all of a block's tiles pass through the ring in order, and are numbered so.
template <Pipeline kPipe>
class Ring {
 public:
  TAILFUSE_INLINE Ring() : base_(ptx::shared_base()) {}

  TAILFUSE_INLINE void initialise() const {
    if (ptx::thread_index() == 0) {
      constexpr int kTeamWarps = kPipe.team_warps();
      for (int stage = 0; stage < kPipe.stages; ++stage) {
        ptx::barrier_init(full(stage), kTeamWarps);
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

  TAILFUSE_INLINE unsigned staging(int warp) const {
    return base_ + kBarrierBytes + warp * kStagingBytes;
  }
  TAILFUSE_INLINE unsigned resident() const { return base_ + kResidentOffset; }
  TAILFUSE_INLINE unsigned stage(unsigned chunk) const {
    return base_ + kRingOffset + chunk % kPipe.stages * kPipe.stage_bytes;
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
  int member;  // This thread's number in the team.
};

template <Pipeline kPipe, class Layer>
TAILFUSE_INLINE void produce(const Layer& layer, const Ring<kPipe>& ring, int warp) {
  constexpr int kTeams = kPipe.teams();
  constexpr int kTeamWarps = kPipe.team_warps();
  const int member = warp % kTeamWarps * kWarp + lane_index();
  layer.with_phase([&](auto phase) {
    if constexpr (kPipe.resident_bytes > 0) {
      layer.load_resident(phase, ring.resident(), ring.resident_barrier());
      ring.arrive(ring.resident_barrier());
    }
    const int count = layer.tiles() * kPipe.chunks;
    TAILFUSE_ROLLED
    for (int i = warp / kTeamWarps; i < count; i += kTeams) {
      // The layer waits for the stage itself, so that it can have loads under way by then.
      layer.fill(phase, {i / kPipe.chunks, i % kPipe.chunks, ring.stage(i), ring.full(i), member},
                 [&] { ring.wait_empty(i); });
      ring.arrive(ring.full(i));
    }
  });
  TensorCore<kPipe.core>::finish_copies();
}

// Adds the chunks [begin, end) of `tile` to the sums. A stage is released one chunk late, so the
// tensor cores always have the next one queued.
template <Pipeline kPipe, class Layer, class Phase>
TAILFUSE_INLINE void accumulate(const Layer& layer, Phase phase, const Ring<kPipe>& ring,
                                int consumer, int tile, int begin, int end, Sums<kPipe>& sums) {
  using Unit = TensorCore<kPipe.core>;
  const unsigned first = tile * kPipe.chunks;
  sums.clear();
  sums.pin();
  TAILFUSE_ROLLED
  for (int chunk = begin; chunk < end; ++chunk) {
    ring.wait_full(first + chunk);
    Unit::begin();
    layer.multiply(phase, sums, ring.stage(first + chunk), ring.resident(), chunk, consumer);
    Unit::commit();
    Unit::template wait<1>();
    if (chunk > begin) ring.arrive(ring.empty(first + chunk - 1));
  }
  if (kPipe.alternate && end == kPipe.chunks) ring.arrive(ring.turn((tile + 1) % kPipe.consumers));
  Unit::template wait<0>();
  sums.pin();
  ring.arrive(ring.empty(first + end - 1));
}

template <Pipeline kPipe, class Layer, class Phase>
TAILFUSE_INLINE void multiply_tile(const Arguments& args, const Layer& layer, Phase phase,
                                   const Ring<kPipe>& ring, int consumer, int tile,
                                   Sums<kPipe>& sums) {
  if constexpr (kPipe.chunks <= kPipe.chunks_per_flush) {
    accumulate<kPipe>(layer, phase, ring, consumer, tile, 0, kPipe.chunks, sums);
  } else {
    constexpr int kThreads = kPipe.consumers * kWarpgroup;
    float* const running = slot(args, kRunningSums) + ptx::thread_index() +
                           Long{ptx::block_index()} * kThreads * kPipe.sets * sums.kRegisters;
    TAILFUSE_ROLLED
    for (int begin = 0; begin < kPipe.chunks; begin += kPipe.chunks_per_flush) {
      const int end = least<int>(begin + kPipe.chunks_per_flush, kPipe.chunks);
      accumulate<kPipe>(layer, phase, ring, consumer, tile, begin, end, sums);
      if (begin > 0)
        sums.for_each([&](float& x, int i) { x += ptx::load(running + i * kThreads); });
      if (end < kPipe.chunks)
        sums.for_each([&](float& x, int i) { ptx::store(running + i * kThreads, x); });
    }
  }
}

// Consumers that alternate take the tensor cores strictly in turn, so one's tail overlaps the
// other's products. It also keeps either from running a whole lap of the ring ahead, where the
// parity of a barrier would mislead it.
template <Pipeline kPipe, class Tail, class Layer>
TAILFUSE_INLINE void consume(const Arguments& args, const Layer& layer, const Ring<kPipe>& ring,
                             int warp) {
  const int consumer = warp / 4;
  if constexpr (kPipe.resident_bytes > 0) ptx::barrier_wait(ring.resident_barrier(), 0);
  TAILFUSE_ROLLED
  for (int tile = kPipe.alternate ? consumer : 0; tile < layer.tiles();
       tile += kPipe.alternate ? kPipe.consumers : 1) {
    if (kPipe.alternate && tile > 0)
      ptx::barrier_wait(ring.turn(consumer), (tile - 1) / kPipe.consumers % 2);
    Sums<kPipe> sums;
    layer.with_phase(
        [&](auto phase) { multiply_tile<kPipe>(args, layer, phase, ring, consumer, tile, sums); });
    layer.template run_tail<Tail>(tile, warp, layer.place(tile, warp, ring.staging(warp)), sums);
  }
}

template <Pipeline kPipe, class Layer, class Tail>
TAILFUSE_INLINE void run_pipeline(const Arguments& args) {
  constexpr bool kMovesRegisters = kPipe.moves_registers();
  const Ring<kPipe> ring;
  ring.initialise();
  const Layer layer(args);
  const int warp = warp_index();
  if (warp >= 4 * kPipe.consumers) {
    if constexpr (kMovesRegisters) ptx::shrink_registers<kPipe.loader_registers()>();
    produce<kPipe>(layer, ring, warp % 4);
  } else {
    if constexpr (kMovesRegisters) ptx::grow_registers<kPipe.consumer_registers()>();
    consume<kPipe, Tail>(args, layer, ring, warp);
  }
}

// The warp's first tile from `first` on that has to be redone, or -1.
template <class Layer>
TAILFUSE_INLINE int next_to_redo(const Layer& layer, int first) {
  const int warp = ptx::thread_index() / kWarp;
  const bool all = layer.must_redo_all(warp);
  for (; first < layer.tiles(); first += kWarp) {
    const int own = first + lane_index();
    const bool marked = own < layer.tiles() && (all || layer.must_redo(own, warp));
    const unsigned nearest = ptx::warp_max(marked ? kWarp - lane_index() : 0);
    if (nearest != 0) return first + kWarp - static_cast<int>(nearest);
  }
  return -1;
}

// Runs after the pipeline, with one warp for each of a tile's. It computes in plain float32 the
// tiles that held Inf, NaN or values beyond float16's range, and most often finds none. Only the
// tile's number lives from one to the next, which leaves the tail all other registers.
template <Pipeline kPipe, Layout kLayout, class Layer, class Tail>
TAILFUSE_INLINE void redo_tiles(const Arguments& args) {
  TAILFUSE_ROLLED
  for (int tile = 0;; ++tile) {
    const Layer layer(args);
    tile = next_to_redo(layer, tile);
    if (tile < 0) return;
    const int warp = ptx::thread_index() / kWarp;
    const Place place = layer.place(tile, warp, ptx::shared_base() + warp * kStagingBytes);
    Sums<kPipe> sums;
    sums.clear();
    layer.multiply_plainly(place, sums);
    run_tail_in_pieces<kPipe, kLayout, Tail>(args, place, sums);
  }
}

}  // namespace tailfuse::cuda
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
