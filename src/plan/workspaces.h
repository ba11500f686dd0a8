// Memory for the values that pass from stage to stage, shared by those whose lives do not overlap.
#pragma once

#include "plan/plan.h"

namespace tailfuse::plan {

// What one stage reads from memory, and writes there.
struct Traffic {
  struct Write {
    Id node = -1;
    // Values of its shape, of which each tile has read all that it needs, and only its own part,
    // before it writes this one.
    std::vector<Id> may_replace{};
  };

  std::vector<Id> reads;
  std::vector<Write> writes;
};

// Once all stages are known, gives every stored value a buffer, and every workspace its life.
void assign_workspaces(Plan& plan, const std::vector<Traffic>& stages);

// Sets the offsets, and returns the floats that hold them all.
Index lay_out(std::vector<Workspace>& workspaces);

}  // namespace tailfuse::plan
