// Gathering the nodes of one kernel.
#pragma once

#include <functional>

#include "plan/agenda.h"
#include "plan/plan.h"

namespace tailfuse::cuda {

using plan::computes;

struct Progress {
  const plan::Plan& plan;
  plan::Agenda agenda;
};

// The stage that starts at `seed`, with loads and computed steps in order. It takes each later node
// whose operands are at hand and that `accept` agrees to.
plan::Stage grow(const Progress& progress, ir::Id seed, const std::function<bool(ir::Id)>& accept);

}  // namespace tailfuse::cuda
