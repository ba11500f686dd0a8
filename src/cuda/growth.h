// Gathering the nodes of one kernel.
#pragma once

#include <functional>

#include "plan/plan.h"

namespace tailfuse::cuda {

using plan::computes;

struct Progress {
  const plan::Plan& plan;
  std::vector<std::vector<ir::Id>> users;
  std::vector<bool> done;  // The node is a constant, or in memory if anything later needs it.
};

// The stage that starts at `seed`, with loads and computed steps in order. It takes each later node
// whose operands are at hand and that `accept` agrees to.
plan::Stage grow(const Progress& progress, ir::Id seed, const std::function<bool(ir::Id)>& accept);

}  // namespace tailfuse::cuda
