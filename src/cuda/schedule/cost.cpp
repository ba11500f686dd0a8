// How long a tiling takes. The constants are estimates for an H100.
#include "cuda/schedule/tiling.h"

#include <cmath>

namespace tailfuse::cuda {
namespace {

// In a cycle of one multiprocessor: its share of the memory, and what it moves to or from the
// cache.
constexpr double kMemoryBytesPerCycle = 13;
constexpr double kFetchedBytesPerCycle = 26;
constexpr double kStoredBytesPerCycle = 32;
// Blocks draw their tiles if each has so many, and if the stores alone take this share of the time.
constexpr Index kDrawingTiles = 48;
constexpr double kDrawingShare = 0.25;

// The units work side by side, but never overlap perfectly.
double overlapped(std::initializer_list<double> units) {
  double sum = 0;
  for (const double unit : units) sum += unit;
  return std::max(units) + 0.25 * sum;
}

// A product needs columns / 2 cycles of the tensor cores, and shared memory gives 128 bytes a
// cycle. Under mma.sync each of four warps reads all the columns.
double product_cycles(const Pipeline& pipe, double products) {
  const double reads = 16 + pipe.columns * (pipe.core == Core::wgmma ? 0.25 : 1);
  return products * (pipe.split ? 3 : 1) * std::max(pipe.columns / 2.0, reads);
}

double tile_cycles(const Tiling& tiling, const Load& load, double stored_bytes) {
  const Pipeline& pipe = tiling.pipe;
  const double multiplying = product_cycles(pipe, load.products) + 40.0 * pipe.chunks;
  const double tail = tiling.tail.instructions * (pipe.alternate ? 1 : pipe.consumers) + 200;
  const double loading = load.packets / kWarpgroup * (pipe.split ? 40 : pipe.scales() ? 25 : 15);
  const double issuing = tail + loading + 5 * load.products + 50.0 * pipe.chunks;
  // Each of the loader's warps has only so many loads in flight.
  const double fetching = std::max(load.loaded_bytes + load.copied_bytes,
                                   load.loaded_bytes * 4 / (pipe.teams * pipe.team_warps)) /
                          kFetchedBytesPerCycle;
  const bool overlaps = pipe.alternate && pipe.consumers == 2;
  const double starved = pipe.stages < 4 ? 1.15 : 1;
  return starved * overlapped({multiplying + (overlaps ? 0 : tail) +
                                   (pipe.stages == 1 ? fetching + 1000.0 * pipe.chunks : 0),
                               issuing, fetching, stored_bytes / kStoredBytesPerCycle});
}

}  // namespace

void share_out(Tiling& tiling, const std::vector<Load>& loads, const Target& target) {
  constexpr double kMostWork = 64;
  const int phases = length(loads);
  const Index all_tiles = tiling.tiles * phases;
  const auto count = static_cast<int>(
      std::clamp<Index>(target.multiprocessors / tiling.channel_blocks, phases, all_tiles));
  tiling.blocks = count * tiling.channel_blocks;

  const double stored_bytes =
      tiling.tail.stored_bytes / static_cast<double>(all_tiles * tiling.channel_blocks);
  std::vector<double> cycles;
  cycles.reserve(phases);
  for (const Load& load : loads) cycles.push_back(tile_cycles(tiling, load, stored_bytes));
  tiling.work.clear();
  for (const double own : cycles)
    tiling.work.push_back(static_cast<int>(std::ceil(kMostWork * own / std::ranges::max(cycles))));

  double slowest = 0;
  for (int phase = 0; phase < phases; ++phase) {
    const int blocks = tiling.first_block(count, phase + 1) - tiling.first_block(count, phase);
    slowest =
        std::max(slowest, static_cast<double>(ceil_div(tiling.tiles, blocks)) * cycles[phase]);
  }
  const auto waves = static_cast<double>(ceil_div(tiling.blocks, target.multiprocessors));
  const double cycles_per_byte = 1 / kMemoryBytesPerCycle / target.multiprocessors;
  tiling.cycles = overlapped({waves * slowest, tiling.tail.stored_bytes * cycles_per_byte}) +
                  tiling.pipe.resident_bytes / kFetchedBytesPerCycle +
                  2.5 * tiling.tail.deferred_bytes * cycles_per_byte;
  tiling.draws = tiling.pipe.alternate && all_tiles >= kDrawingTiles * count &&
                 tiling.tail.stored_bytes * cycles_per_byte >= kDrawingShare * tiling.cycles;
}

}  // namespace tailfuse::cuda
