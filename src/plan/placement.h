// Which buffer holds each value that leaves a tile, and with what strides.
#pragma once

#include "plan/plan.h"

namespace tailfuse::plan {

// Starts a plan: places the sources, the outputs and their views, and adds a copy wherever strides
// cannot express a reshape or an output has no op of its own to write it.
Plan place_boundary(const ir::Graph& graph, const std::vector<Shape>& strides);

// The strides that `id` has, or would get if `stage` stored it.
Shape strides_in(const Plan& plan, const Stage& stage, ir::Id id);

// Once all stages are known, gives every stored value a workspace or a place in an output.
void assign_workspaces(Plan& plan);

}  // namespace tailfuse::plan
