// The skeleton of a tensor-core kernel. Blocks are persistent. One warpgroup fills a ring of stages
// in shared memory; the others multiply what it brings and run the tail.
//
// A Layer says what is multiplied:
//   has(tile), place(tile, warp, staging) this block's tiles, numbered from 0
//   with_phase(action)                    calls action(phase), with the block's as a constant
//   load_resident, fill, multiply         the operands' way into the ring and out of it
//   kLabels                               whether `fill` labels its chunks; see Ring::label
//   kUnrolls                              whether wgmma takes so few chunks that each gets its code
//   starts(phase, set)                    whether any product goes to that set of sums
//   finisher<Tail>(warp)                  what turns a tile's sums into results
#pragma once

#include "cuda/kernels/operands.h"
#include "cuda/kernels/ring.h"
#include "cuda/kernels/sums.h"

// Offsets within a tile are 32-bit on purpose, for a GPU multiplies those faster.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)
namespace tailfuse::cuda {

template <Pipeline kPipe, class Layer>
TAILFUSE_INLINE void produce(const Layer& layer, const Ring<kPipe>& ring, int warp) {
  const int team = warp / kPipe.team_warps;
  const int member = warp % kPipe.team_warps * kWarp + lane_index();
  layer.with_phase([&](auto phase) TAILFUSE_INLINE_LAMBDA {
    if constexpr (kPipe.resident_bytes > 0) {
      layer.load_resident(phase, ring.resident(), ring.resident_barrier());
      ring.arrive(ring.resident_barrier());
    }
    TAILFUSE_ROLLED
    for (unsigned i = team; team < kPipe.teams && layer.has(i / kPipe.chunks); i += kPipe.teams) {
      const Delivery job{static_cast<int>(i / kPipe.chunks),
                         static_cast<int>(i % kPipe.chunks),
                         ring.stage(i),
                         ring.full(i),
                         ring.label(i),
                         member,
                         i < kPipe.stages};
      // The layer waits for the stage itself, so that it can have loads under way by then.
      layer.fill(phase, job, [&] { ring.wait_empty(i); });
      ring.arrive(ring.full(i));
    }
  });
  TensorCore<kPipe.core>::finish_copies();
}

// Multiplies the chunks [begin, end) of `tile`, and returns whether any had a label other than 1.
//
// A stage is released one chunk late, so the tensor cores always have the next one queued. Only
// where the label changes do they run dry, so that the sums can move to the new scale, and where
// the ring has room for a single stage.
template <Pipeline kPipe, class Layer, class Phase>
TAILFUSE_INLINE bool accumulate(const Layer& layer, Phase phase, const Ring<kPipe>& ring,
                                int consumer, int tile, int begin, int end, Sums<kPipe>& sums) {
  using Unit = TensorCore<kPipe.core>;
  constexpr int kLate = kPipe.stages > 1 ? 1 : 0;
  const unsigned first = tile * kPipe.chunks;
  // Unrolled, the first product of each set overwrites it. In a loop, the compiler would take that
  // for a read, and keep the last tile's sums alive.
  sums.for_each([&](float& sum, int i) {
    if (!Layer::kUnrolls || !Layer::starts(phase, i / sums.kRegisters)) sum = 0;
  });
  sums.pin();
  const auto receive = [&](int chunk) {
    ring.wait_full(first + chunk);
    return Layer::kLabels ? ptx::load_shared(ring.label(first + chunk)) : 1.0f;
  };
  const auto multiply = [&](int chunk) TAILFUSE_INLINE_LAMBDA {
    Unit::begin();
    layer.multiply(phase, sums, ring.stage_packet(first + chunk), ring.resident_packet(), chunk,
                   consumer, !Layer::kUnrolls || chunk > begin);
    Unit::commit();
    Unit::template wait<kLate>();
    if (kLate == 1 ? chunk > begin : chunk + 1 < end)
      ring.arrive(ring.empty(first + chunk - kLate));
  };
  bool labelled = false;
  float scale = receive(begin);
  const auto differs = [&](float label) { return Layer::kLabels && ptx::any(label != scale); };
  const auto move_to = [&](float label) TAILFUSE_INLINE_LAMBDA {
    ptx::rarely<Rare::scaled>();
    Unit::template wait<0>();
    sums.pin();
    const float factor = ptx::absolute(scale) * inverse_scale(ptx::absolute(label));
    sums.for_each([&](float& sum, int) { sum *= factor; });
    sums.pin();
    scale = label;
    labelled = true;
  };

  if constexpr (Layer::kUnrolls) {
    multiply(begin);
    TAILFUSE_UNROLL
    for (int chunk = begin + 1; chunk < end; ++chunk) {
      if (const float label = receive(chunk); differs(label)) move_to(label);
      multiply(chunk);
    }
  } else {
    // If the inner loop could write the sums, the compiler would wait for each product.
    TAILFUSE_ROLLED
    for (int chunk = begin;;) {
      float label = 1;
      TAILFUSE_ROLLED
      do {
        multiply(chunk);
        if (++chunk == end) break;
        label = receive(chunk);
      } while (!differs(label));
      if (chunk == end) break;
      move_to(label);
    }
  }
  if (kPipe.alternate && end == kPipe.chunks)
    ring.arrive(ring.turn(kPipe.consumers - 1 - consumer));
  Unit::template wait<0>();
  sums.pin();
  ring.arrive(ring.empty(first + end - 1));
  if (differs(1)) move_to(1);
  return labelled;
}

template <Pipeline kPipe, class Layer, class Phase>
TAILFUSE_INLINE bool multiply_tile(const Arguments& args, const Layer& layer, Phase phase,
                                   const Ring<kPipe>& ring, int consumer, int tile,
                                   Sums<kPipe>& sums) {
  if constexpr (kPipe.chunks <= kPipe.chunks_per_flush) {
    return accumulate<kPipe>(layer, phase, ring, consumer, tile, 0, kPipe.chunks, sums);
  } else {
    constexpr int kThreads = kPipe.consumers * kWarpgroup;
    struct alignas(16) Four {
      float of[4];
    };
    const auto for_each_four = [&](auto visit) {
      Four* const first = slot<Four>(args, kRunningSums) +
                          Long{ptx::block_index()} * kThreads * (sums.kCount / 4) +
                          ptx::thread_index();
      TAILFUSE_UNROLL
      for (int i = 0; i < sums.kCount; i += 4)
        visit(first + i / 4 * kThreads, &sums.sets[i / sums.kRegisters][i % sums.kRegisters]);
    };
    bool labelled = false;
    TAILFUSE_ROLLED
    for (int begin = 0; begin < kPipe.chunks; begin += kPipe.chunks_per_flush) {
      const int end = least<int>(begin + kPipe.chunks_per_flush, kPipe.chunks);
      labelled |= accumulate<kPipe>(layer, phase, ring, consumer, tile, begin, end, sums);
      if (begin > 0) {
        for_each_four([](const Four* running, float* own) {
          const Four earlier = ptx::load(running);
          TAILFUSE_UNROLL
          for (int i = 0; i < 4; ++i) own[i] += earlier.of[i];
        });
      }
      if (end < kPipe.chunks) {
        for_each_four([](Four* running, const float* own) {
          ptx::store(running, {own[0], own[1], own[2], own[3]});
        });
      }
    }
    return labelled;
  }
}

// Consumers that alternate take the tensor cores strictly in turn, so one's tail overlaps the
// other's products. It also keeps either from running a whole lap of the ring ahead, where the
// parity of a barrier would mislead it.
template <Pipeline kPipe, class Tail, class Layer>
TAILFUSE_INLINE void consume(const Arguments& args, const Layer& layer, const Ring<kPipe>& ring,
                             int warp) {
  const int consumer = warp / 4;
  const auto finish = layer.template finisher<Tail>(warp);
  if constexpr (kPipe.resident_bytes > 0) ptx::barrier_wait(ring.resident_barrier(), 0);
  TAILFUSE_ROLLED
  for (int tile = kPipe.alternate ? consumer : 0; layer.has(tile);
       tile += kPipe.alternate ? kPipe.consumers : 1) {
    if (kPipe.alternate && tile > 0)
      ptx::barrier_wait(ring.turn(consumer), (tile - 1U) / kPipe.consumers % 2);
    Sums<kPipe> sums;
    bool labelled = false;
    layer.with_phase([&](auto phase) TAILFUSE_INLINE_LAMBDA {
      labelled = multiply_tile<kPipe>(args, layer, phase, ring, consumer, tile, sums);
    });
    finish(tile, layer.place(tile, warp, ring.staging(warp)), sums, labelled);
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

}  // namespace tailfuse::cuda
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
