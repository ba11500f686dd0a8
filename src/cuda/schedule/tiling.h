// The choice of a tensor-core kernel for a contraction: its tile, pipeline and tail.
#pragma once

#include <optional>

#include "cuda/policy.h"
#include "cuda/schedule/taps.h"
#include "cuda/schedule/tile_tail.h"

namespace tailfuse::cuda {

struct Tiling {
  Pipeline pipe{};
  Layout layout{};
  TileTail tail{};
  int octets = 0;                   // Of the contracted axis, in a chunk.
  std::vector<TilePhase> phases{};  // A convolution's.
  std::vector<int> work{1};         // For each phase, the time of a tile, relative to the others.
  Index channel_blocks = 1;         // A block keeps to one of these, and to one phase.
  Index tiles = 0;                  // Of each phase and block of channels.
  Index blocks = 0;
  bool packs_weights = true;  // In a launch of its own.
  bool packs_input = false;   // Likewise, that of a linear layer.
  bool draws = false;         // See kernels/tile_queue.h.
  double cycles = 0;          // The cost model's estimate.

  // Among the `count` blocks that have the same channels.
  int first_block(int count, int phase) const;
};

// None for a contraction that the templates do not cover.
std::optional<Tiling> choose_tiling(const Progress& progress, Id seed, const Target& target,
                                    const Policy& policy);

// Of a stage, before any streamed weights.
int input_bytes(const Tiling& tiling);

// What one tile asks of a multiprocessor.
struct Load {
  double products = 0;
  double loaded_bytes = 0;  // From the L2 cache, through the loader's registers.
  double copied_bytes = 0;  // From there, past them.
  double packets = 0;  // That the loader converts. They count twice if it must find their places.
};

// Sets the tiling's blocks, the work of its phases, its cycles and whether it draws. `loads` has an
// entry for each phase.
void share_out(Tiling& tiling, const std::vector<Load>& loads, const Target& target);

}  // namespace tailfuse::cuda
