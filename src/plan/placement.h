// Which buffer holds each value that leaves a tile, and with what strides.
#pragma once

#include "plan/plan.h"

namespace tailfuse::plan {

// What a back end likes for the values that follow from convolutions.
enum class Layouts : std::uint8_t { row_major, channels_last };

// Starts a plan: places the sources, the outputs, the joins and their views, and adds a copy
// wherever strides cannot express a reshape or a value cannot be written where it is wanted.
Plan place_boundary(const ir::Graph& graph, const std::vector<Shape>& strides, Layouts layouts);

// The strides that `id` has, or would get if `stage` stored it.
Shape strides_in(const Plan& plan, const Stage& stage, ir::Id id);

}  // namespace tailfuse::plan
