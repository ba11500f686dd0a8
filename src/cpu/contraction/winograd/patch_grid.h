// The patches that cover one tile under Winograd's algorithm.
#pragma once

#include "cpu/contraction/winograd/forms.h"
#include "cpu/tile/tile.h"

namespace tailfuse::cpu::winograd {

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
  }

  // The index along an axis of the patch in this row.
  Index patch_of(Index row, int axis) const {
    return patches[axis].begin + row / row_stride[axis] % patches[axis].size();
  }

  bool is_spare(Index row) const {
    return spare_rows > 0 && row % row_stride[0] >= row_stride[0] - spare_rows;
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
};

}  // namespace tailfuse::cpu::winograd
