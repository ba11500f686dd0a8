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

  // Whether the value lies in memory as whole cells, with this axis in their lanes.
  bool lies_in_cells(Id id, int axis) const {
    const plan::Placement& place = placements[id];
    return place.strides[axis] == 1 && place.channel_offsets.empty() &&
           (graph[id].shape[axis] + (axis == 1 ? place.spare_channels : 0)) % kCell == 0;
  }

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
