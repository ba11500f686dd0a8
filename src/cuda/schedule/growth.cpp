#include "cuda/schedule/growth.h"

#include <set>

#include "cuda/kernels/types.h"

namespace tailfuse::cuda {

Stage grow(const Progress& progress, Id seed, const std::function<bool(Id)>& accept) {
  // No node needs more: three operands and a result, or a result and its scratch tensors.
  constexpr int kSlotsPerNode = 4;
  const ir::Graph& graph = progress.plan.graph;
  Stage stage{seed};
  const auto has = [&](Id id) {
    return std::ranges::find(stage.steps, id, &Step::node) != stage.steps.end();
  };
  const auto at_hand = [&](Id id) { return progress.agenda.is_done(id) || has(id); };

  int slots = kScratchSlots;
  // In order of id, so that a node comes up only after all its operands have.
  for (std::set<Id> candidates = {seed};
       !candidates.empty() && slots + kSlotsPerNode <= kMostSlots;) {
    const Id id = candidates.extract(candidates.begin()).value();
    const Node& node = graph[id];
    if (id != seed && !(std::ranges::all_of(node.operands, at_hand) && accept(id))) continue;
    for (const Id operand : node.operands) {
      if (has(operand) || graph[operand].op == Op::constant) continue;
      stage.steps.push_back({.node = operand, .loaded = true});
      ++slots;
    }
    stage.steps.push_back({id});
    slots += node.kind() == Kind::reduce ? kSlotsPerNode : 1;
    candidates.insert(progress.agenda.users(id).begin(), progress.agenda.users(id).end());
  }
  for (Step& step : stage.steps) {
    const std::span<const Id> users = progress.agenda.users(step.node);
    step.stored = computes(step) && (progress.plan.placements[step.node].buffer >= 0 ||
                                     users.empty() || !std::ranges::all_of(users, has));
  }
  return stage;
}

}  // namespace tailfuse::cuda
