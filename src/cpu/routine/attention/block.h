// Attention works on a block of scores at a time. Queries lie in the lanes, so a softmax along the
// keys is plain arithmetic between cells, and a block is [slab of queries][key][16].
#pragma once

#include "cpu/dispatch.h"
#include "cpu/routine/attention/kernels.h"
#include "cpu/routine/routine.h"

namespace tailfuse::cpu::attention {

inline constexpr Index kMostSlabs = 4;
inline constexpr Index kMostKeys = 128;
inline constexpr Index kPerSlab = (kMostKeys + 1) * kCell;  // Odd, to use all sets of the cache.

// What one task works on.
struct Queries {
  Axes matrix;  // Along the leading axes.
  Range rows;

  Index slabs() const { return ceil_div(rows.size(), kCell); }
};

// Where the queries' matrix starts in an operand, whose leading extents may divide the result's.
inline Index start_in(const Job& job, int operand, const Queries& queries) {
  Index offset = 0;
  for (int axis = 0; axis < length(queries.matrix); ++axis) {
    const Index repeats = job.node.shape[axis] / job.operand(operand).shape[axis];
    offset += queries.matrix[axis] / repeats * job.strides(operand)[axis];
  }
  return offset;
}

}  // namespace tailfuse::cpu::attention
