// What each algorithm costs, in cycles. The bare numbers are least-squares fits to timings of
// bench/layers.h under many choices, on Zen 5 with AVX-512 and with AVX2. Those of blocks
// are estimates from profiles on Ice Lake. `make choices` judges them all.
#pragma once

#include "plan/memory_cost.h"

namespace tailfuse::plan {

struct ContractionTile {
  const Machine& machine;
  const Shape& input_strides;
  double input_floats;
  double head_cycles;  // For each cell of the input.
  std::array<Range, kMaxRank> box{};

  // For packing a box of the input.
  double reading_cycles(const Extents& extents) const {
    double floats = 1;
    for (int axis = 0; axis < length(input_strides); ++axis) floats *= real(extents[axis]);
    return transfer_cycles(extents, input_strides, input_floats) + floats / kLanes * head_cycles;
  }
};

struct ContractionCost {
  double per_tile = 0;
  double per_call = 0;  // On one thread.
  double scratch_bytes = 0;
  double tile_weight_lines = 0;
  double all_weight_lines = 0;
};

// These also make the choices that follow from the tile: the task, and how operands are packed.
ContractionCost direct_cost(const ContractionTile& tile, Stage& stage);
ContractionCost lanewise_cost(const ContractionTile& tile, Stage& stage);
ContractionCost winograd_cost(const ContractionTile& tile, Stage& stage);

// For a whole call on one thread, whatever the tiles. It picks the forms that are worth tiling.
double rough_winograd_cycles(const Stage& stage, const std::vector<WinogradAxis>& form,
                             const Machine& machine);

// For one block of so many rows and output channels. Infinite if that needs too much memory.
double block_cycles(const Contraction& contraction, Index rows, Index columns,
                    const Machine& machine);

// As many input channels at a time as let the packed rows of a block stay in L2. They are whole
// passes, so the rounding does not depend on them.
Index sweep_depth(const Contraction& contraction, Index rows, const Machine& machine);

}  // namespace tailfuse::plan
