// Attention works on a block of scores at a time. Queries lie in the lanes, so a softmax along the
// keys is plain arithmetic between cells, and a block is [slab of queries][key][16].
#pragma once

#include "cpu/contraction/paired/kernels.h"
#include "cpu/dispatch.h"
#include "cpu/routine/attention/kernels.h"
#include "cpu/routine/routine.h"

namespace tailfuse::cpu::attention {

inline constexpr Index kMostSlabs = 4;
inline constexpr Index kMostKeys = 128;
// With room for the head that paired products put before the next, and odd, to use all sets of the
// cache.
inline constexpr Index kPerSlab = (kMostKeys + 1) * kCell + paired::kSlabHead;

// Even blocks of keys. Paired products take whole cells.
inline Index block_keys(Index keys, bool pairs) {
  return round_up(ceil_div(keys, ceil_div(keys, kMostKeys)), pairs ? kCell : 1);
}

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
