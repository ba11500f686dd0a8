// Memory for the values that pass from stage to stage, shared by those whose lives do not overlap.
#pragma once

#include "plan/plan.h"

namespace tailfuse::plan {

// Once all stages are known, gives every stored value a buffer, and every workspace its life.
void assign_workspaces(Plan& plan);

// Sets the offsets, and returns the floats that hold them all.
Index lay_out(std::vector<Workspace>& workspaces);

}  // namespace tailfuse::plan
