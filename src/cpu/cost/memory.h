// The machine that a plan is for, and what its caches and memory cost, in cycles of one core.
#pragma once

#include <array>

#include "base/sizes.h"
#include "cpu/cost/coefficients.h"
#include "cpu/kernels/kernels.h"

namespace tailfuse::cpu {

inline constexpr double kCellBytes = kCell * sizeof(float);
inline constexpr double kSharedCacheBytes = 8 << 20;
// An output of so many floats is stored past the caches. No stage waits for it.
inline constexpr Index kHugeOutput = Index{5} << 20;

struct Machine {
  Index l1_bytes = Index{32} << 10;
  Index l2_bytes = Index{512} << 10;
  int vector_width = 8;
  int panel_slabs = 1;      // Slabs of output channels that the micro-kernel likes to take at once.
  int accumulators = 12;    // The vectors of sums that it keeps in registers.
  bool adds_apart = false;  // Its vector additions leave the multiply-add units free.
  bool has_wide_units = false;  // Those all take 512 bits in one cycle, and outrun its caches.
  const Bfloat16Unit* bf16_dots = nullptr;  // Null where it has none.
  const Bfloat16Unit* amx = nullptr;
  int cores = 1;
  int threads = 1;
  bool cold_weights = false;  // The graph has more than stay in the caches from call to call.
  const Coefficients* costs = &kCoefficients;

  // Of a dot product of bfloat16, over those of a multiply-add.
  double dot_cycles() const { return adds_apart ? 1 : costs->couples.dot_on_intel; }
  double vectors_per_cell() const { return double{kCell} / vector_width; }

  // What bears on rounding is chosen for this, so that the thread count has no say.
  Machine with_all_cores() const {
    Machine all = *this;
    all.threads = cores;
    return all;
  }
};

using Extents = std::array<Index, kMaxRank>;

constexpr double real(Index value) { return static_cast<double>(value); }

// The share of a working set that a cache does not hold.
inline double spilled(double footprint, double capacity) {
  return std::clamp(footprint / capacity - 0.5, 0.0, 1.0);
}

// For one pass over cells, by the cache that they fit.
double cycles_per_cell(double footprint, const Machine& machine);
// The same for a step of a tail, which reads its cells in order.
double tail_cycles_per_cell(double footprint, const Machine& machine);

// For moving a box of `extents` to or from a tensor.
double transfer_cycles(const Extents& extents, std::span<const Index> strides, double tensor_floats,
                       const Machine& machine);

}  // namespace tailfuse::cpu
