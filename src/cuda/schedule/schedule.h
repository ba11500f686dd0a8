// A plan for a GPU. Buffers, views and workspaces are placed as for the CPU; the stages differ,
// because a tail has to fit a tile's registers.
#pragma once

#include "cuda/schedule/rows.h"
#include "cuda/schedule/tiling.h"

namespace tailfuse::cuda {

struct Schedule {
  plan::Plan plan;
  // For each stage. One with neither is generic: any op on operands in memory, then maps of its
  // shape.
  std::vector<std::optional<Tiling>> tilings{};
  std::vector<std::optional<RowStage>> rows{};
};

// `strides` holds those of the graph's sources, then those of its outputs.
Schedule make_schedule(const ir::Graph& graph, const std::vector<Shape>& strides,
                       const Target& target, const Settings& settings);

// The first node that the stage computes.
ir::Id head(const plan::Stage& stage);

}  // namespace tailfuse::cuda
