// Which nodes join a stage.
#pragma once

#include "cpu/schedule/schedule.h"
#include "plan/agenda.h"

namespace tailfuse::cpu {

struct Progress {
  std::map<ir::Id, Intake> intakes;  // Of convolutions.
  plan::Agenda agenda;
};

// The stage that starts at `seed` and takes every node it can, without tiles yet. Reductions from
// node `first_open` on span tiles, so their users are left to a later stage.
Stage fuse(const Schedule& plan, const Progress& progress, ir::Id seed, ir::Id first_open);

}  // namespace tailfuse::cpu
