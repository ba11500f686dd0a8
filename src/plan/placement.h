// Which buffer holds each value that leaves a tile, and with what strides.
#pragma once

#include "plan/plan.h"

namespace tailfuse::plan {

// What a back end likes for the values that follow from convolutions.
enum class Layouts : std::uint8_t { row_major, channels_last };

// Starts a plan: places the sources, the outputs, the joins and their views, and adds a copy
// wherever strides cannot express a reshape or a value cannot be written where it is wanted.
Plan place_boundary(const ir::Graph& graph, const std::vector<Shape>& strides, Layouts layouts);

// The strides that `id` has, or would get if a stage stored it that likes this axis innermost. With
// `waits`, the stage has a reduction that spans tiles.
Shape strides_for(const Plan& plan, Id id, int innermost, bool waits);

}  // namespace tailfuse::plan
