// A plan for a GPU. Buffers, views and workspaces are placed as for the CPU; the stages differ,
// because a tail has to fit a tile's registers.
#pragma once

#include "cuda/schedule/rows.h"
#include "cuda/schedule/tiling.h"

namespace tailfuse::cuda {

// One with neither is generic: any op on operands in memory, then maps and casts of its shape.
struct Kernel {
  std::optional<Tiling> tiling;
  std::optional<RowStage> rows;
};

struct Schedule {
  plan::Plan plan;
  std::vector<Stage> stages{};
  std::vector<Kernel> kernels{};  // For each stage.
};

// `strides` holds those of the graph's sources, then those of its outputs.
Schedule make_schedule(const ir::Graph& graph, const std::vector<Shape>& strides,
                       const Target& target, const Policy& policy);

}  // namespace tailfuse::cuda
