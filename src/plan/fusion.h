// Which nodes join a stage.
#pragma once

#include "plan/agenda.h"
#include "plan/plan.h"

namespace tailfuse::plan {

struct Progress {
  std::map<ir::Id, Head> heads;  // Of convolutions.
  Agenda agenda;
};

// The stage that starts at `seed` and takes every node it can, without tiles yet. Reductions from
// node `first_open` on span tiles, so their users are left to a later stage.
Stage fuse(const Plan& plan, const Progress& progress, ir::Id seed, ir::Id first_open);

}  // namespace tailfuse::plan
