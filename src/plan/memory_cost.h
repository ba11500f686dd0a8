// What the cost model assumes about caches and memory, in cycles of one core.
#pragma once

#include <array>

#include "plan/plan.h"

namespace tailfuse::plan {

inline constexpr double kCellBytes = kLanes * sizeof(float);
inline constexpr double kCyclesPerMemoryLine = 16;
inline constexpr double kSharedCacheBytes = 8 << 20;

using Extents = std::array<Index, kMaxRank>;

constexpr double real(Index value) { return static_cast<double>(value); }

// The share of a working set that a cache does not hold.
inline double spilled(double footprint, double capacity) {
  return std::clamp(footprint / capacity - 0.5, 0.0, 1.0);
}

// For one pass over cells, by the cache that they fit.
double cycles_per_cell(double footprint, const Machine& machine);

// For moving a box of `extents` to or from a tensor.
double transfer_cycles(const Extents& extents, const Shape& strides, double tensor_floats);

// For reading or writing `floats` in one sweep, on all threads.
double sweep_cycles(double floats, const Machine& machine);

}  // namespace tailfuse::plan
