// How a graph of primitives runs on the CPU.
#pragma once

#include "cpu/schedule/policy.h"
#include "cpu/schedule/stage.h"
#include "plan/plan.h"

namespace tailfuse::cpu {

inline constexpr int kMostTrays = 16;  // Of a relay.

// Values that never lie in memory as a whole. Each thread holds a few of their rows at a time.
struct Tray {
  std::vector<Id> values;  // One, or a join and its operands.
  Index rows = 0;
  Index pitch = 0;
};

// Stages through which each thread carries its rows, without waiting for the others in between.
// Their tiles have one sample each.
struct Relay {
  int first = 0;
  int last = 0;
  std::vector<Tray> trays{};

  // Or -1.
  int tray_of(Id id) const {
    const auto found =
        std::ranges::find_if(trays, [&](const Tray& tray) { return contains(tray.values, id); });
    return found == trays.end() ? -1 : static_cast<int>(found - trays.begin());
  }
};

struct Schedule : plan::Plan {
  Machine machine{};  // What it was made for,
  Policy policy{};    // and under which policy.
  std::vector<Stage> stages{};
  std::vector<Relay> relays{};
  Index workspace_floats = 0;
  std::vector<bool> summed{};  // For each node, as budget::summed_over_positions has it.
  // Its fast methods are judged by their errors relative to their own results.
  bool is_training_step = false;

  // Or null.
  const Relay* relay_of(int stage) const {
    const auto found = std::ranges::lower_bound(relays, stage, {}, &Relay::last);
    return found != relays.end() && found->first <= stage ? &*found : nullptr;
  }

  // Whether the value lies in memory as whole cells, with this axis in their lanes.
  bool lies_in_cells(Id id, int axis) const {
    const plan::Placement& place = placements[id];
    return graph[id].dtype == Dtype::float32 && place.strides[axis] == 1 &&
           place.channel_offsets.empty() &&
           (graph[id].shape[axis] + (axis == 1 ? place.spare_channels : 0)) % kCell == 0;
  }

  // The one that suits a product of matrices, or null if floats do.
  const Bfloat16Unit* unit_for(const Node& product) const;

  bool pairs_attention(Id id) const;

  bool freezes(const Node& contraction) const {
    const Node* weights = &graph[contraction.operands[1]];
    while (weights->kind() == Kind::view && weights->formulas.empty())
      weights = &graph[weights->operands[0]];
    return policy.frozen && weights->op == Op::param && weights->formulas.empty();
  }
};

// `strides` holds those of the graph's sources, then those of its outputs.
Schedule make_schedule(ir::Graph graph, const std::vector<Shape>& strides, const Machine& machine,
                       const Policy& policy = {});

// The strides that `id` has, or would get if `stage` stored it.
Shape strides_in(const Schedule& plan, const Stage& stage, Id id);

std::string describe_attention(const Node& node);
std::string describe(const Schedule& plan, int stages_before = 0);

}  // namespace tailfuse::cpu
