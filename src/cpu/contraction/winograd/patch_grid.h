// The patches that cover one tile under Winograd's algorithm.
#pragma once

#include <bit>

#include "cpu/contraction/winograd/forms.h"
#include "cpu/tile/tile.h"

namespace tailfuse::cpu::winograd {

// A power of two, so that a sample's energies are summed in the same order wherever it lies.
inline Index lanes_per_sample(Index depth) {
  return static_cast<Index>(std::bit_ceil(static_cast<std::uint64_t>(depth)));
}

// How many samples of a box lie side by side in the lanes of the transformed input, which few
// channels would leave empty. The grid is then that of one sample.
inline Index samples_in_cell(const Contraction& layer, const Box& box) {
  const Index samples = box[0].size();
  return layer.groups == 1 && samples * lanes_per_sample(layer.depth) <= kCell ? samples : 1;
}

// Each input index along the direct axis is a slice, and each patch of a slice is a row of the
// matrix products. The lane axis has no part in the arrays.
struct PatchGrid {
  PatchGrid() = default;
  PatchGrid(const Stage& stage, const Form& form, const Box& out) {
    for (int a = stage.rank() - 1; a >= 0; --a) {
      if (a == stage.lane_axis) continue;
      const Cut& axis = form[a];
      const Sliding& sliding = stage.steps[0].sliding[a];
      patches[a] = axis.direct ? sliding.input_range(out[a]) : axis.patches(out[a]);
      patches[a].end += axis.spare_patches();
      spare_rows += axis.spare_patches();
      padded[a] = axis.direct ? patches[a] : axis.inputs(patches[a]);
      real[a] = {std::max<Index>(padded[a].begin, 0), std::min(padded[a].end, sliding.input)};
      has_real = has_real && !real[a].empty();
      position_stride[a] = positions;
      positions *= padded[a].size();
      points *= axis.points();
      row_stride[a] = axis.direct ? 0 : rows;
      (axis.direct ? slices : rows) *= patches[a].size();
    }
    turns = ceil_div(rows - spare_rows, stage.layer().loops.rows);
  }

  // The index along an axis of the patch in this row.
  Index patch_of(Index row, int axis) const {
    return patches[axis].begin + row / row_stride[axis] % patches[axis].size();
  }

  bool is_spare(Index row) const {
    return spare_rows > 0 && row % row_stride[0] >= row_stride[0] - spare_rows;
  }

  // The rows that are multiplied together, and then transformed back.
  Range turn(Index index) const {
    const Index count = rows - spare_rows;
    return {count * index / turns, count * (index + 1) / turns};
  }

  Box patches{};
  Box padded{};  // The inputs that they read.
  Box real{};    // Those that are not padding.
  bool has_real = true;
  std::array<Index, kMaxRank> position_stride{};  // In `padded`.
  std::array<Index, kMaxRank> row_stride{};       // 0 on the direct axis.
  Index positions = 1;
  Index points = 1;
  Index slices = 1;
  Index rows = 1;
  Index spare_rows = 0;  // So many of each sample only serve the later chunks of others.
  Index turns = 1;
};

}  // namespace tailfuse::cpu::winograd
