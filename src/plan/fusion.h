// Which nodes join a stage.
#pragma once

#include "plan/plan.h"

namespace tailfuse::plan {

struct Progress {
  std::vector<std::vector<ir::Id>> users;
  std::vector<bool> done;  // Planned already: the node is a constant, or in memory if it is needed.
  std::vector<bool> passive{};     // The node is no step: a view, a join or a part of a head.
  std::map<ir::Id, Head> heads{};  // Of convolutions.
};

// The stage that starts at `seed` and takes every node it can, without tiles yet. Reductions from
// node `first_open` on span tiles, so their users are left to a later stage.
Stage fuse(const Plan& plan, const Progress& progress, ir::Id seed, ir::Id first_open);

}  // namespace tailfuse::plan
