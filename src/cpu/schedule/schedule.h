// How a graph of primitives runs on the CPU.
#pragma once

#include "cpu/schedule/policy.h"
#include "cpu/schedule/stage.h"
#include "plan/plan.h"

namespace tailfuse::cpu {

struct Schedule : plan::Plan {
  Machine machine{};  // What it was made for,
  Policy policy{};    // and under which policy.
  std::vector<Stage> stages{};
  Index workspace_floats = 0;

  bool freezes(const Node& contraction) const {
    return policy.frozen && graph[graph.view_root(contraction.operands[1])].op == Op::param;
  }
};

// `strides` holds those of the graph's sources, then those of its outputs.
Schedule make_schedule(const ir::Graph& graph, const std::vector<Shape>& strides,
                       const Machine& machine, const Policy& policy = {});

// The strides that `id` has, or would get if `stage` stored it.
Shape strides_in(const Schedule& plan, const Stage& stage, Id id);

std::string describe(const Schedule& plan);

}  // namespace tailfuse::cpu
