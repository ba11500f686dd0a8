// The choice of a tensor-core kernel for a contraction: its tile, pipeline and tail.
#pragma once

#include <optional>

#include "cuda/schedule/taps.h"
#include "cuda/schedule/tile_tail.h"
#include "cuda/settings.h"

namespace tailfuse::cuda {

// Of one multiprocessor of an H100.
inline constexpr double kMemoryBytesPerCycle = 13;
inline constexpr double kCacheBytesPerCycle = 22;

struct Tiling {
  Pipeline pipe{};
  Layout layout{};
  TileTail tail{};
  int octets = 0;                   // Of the contracted axis, in a chunk.
  std::vector<TilePhase> phases{};  // A convolution's.
  Index jobs = 1;                   // A block keeps to one phase and one block of channels.
  Index tiles = 0;                  // Of each job.
  Index blocks = 0;
  double cycles = 0;  // The cost model's estimate.
};

// None for a contraction that the templates do not cover.
std::optional<Tiling> choose_tiling(const Progress& progress, ir::Id seed, const Target& target,
                                    const Settings& settings);

// Of a stage, before any streamed weights.
int input_bytes(const Tiling& tiling);

}  // namespace tailfuse::cuda
