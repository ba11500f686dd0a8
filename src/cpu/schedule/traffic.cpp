#include "cpu/schedule/passes.h"

namespace tailfuse::cpu {

plan::Traffic traffic_of(const ir::Graph& graph, const Stage& stage) {
  // The contraction or the gather reads these at other places than a tile's own.
  std::vector<Id> around;
  for (const Id id : stage.intake.nodes)
    std::ranges::copy(graph[id].operands, std::back_inserter(around));
  if (stage.contraction)
    std::ranges::copy(graph[stage.steps[0].node].operands, std::back_inserter(around));
  const bool has_halos = std::ranges::count(stage.steps, Action::window, &Step::action) > 0;
  std::vector<int> last_use(stage.steps.size());
  for (int i = 0; i < length(stage.steps); ++i) {
    for (const int operand : stage.steps[i].operands) last_use[operand] = i;
  }
  plan::Traffic traffic{around, {}};
  for (int i = 0; i < length(stage.steps); ++i) {
    const Step& result = stage.steps[i];
    if (result.action == Action::load) traffic.reads.push_back(result.node);
    if (!result.stored) continue;
    traffic.writes.push_back({result.node});
    if (has_halos || stage.is_routine() || result.open || result.domain != stage.domain) continue;
    for (int j = 0; j < i; ++j) {
      const Step& step = stage.steps[j];
      if (step.action == Action::load && step.domain == stage.domain && last_use[j] <= i &&
          std::ranges::count(around, step.node) == 0 && (!result.in_memory || step.absorbed))
        traffic.writes.back().may_replace.push_back(step.node);
    }
  }
  return traffic;
}

void assign_workspaces(Schedule& plan) {
  std::vector<plan::Traffic> traffic;
  traffic.reserve(plan.stages.size());
  for (const Stage& stage : plan.stages) traffic.push_back(traffic_of(plan.graph, stage));
  // A relay's stages run at the same time, so none may write over what another reads.
  for (const Relay& relay : plan.relays) {
    for (int s = relay.first; s <= relay.last; ++s) {
      for (plan::Traffic::Write& write : traffic[s].writes) write.may_replace.clear();
      if (s < relay.last)
        std::ranges::copy(traffic[s].reads, std::back_inserter(traffic[relay.last].reads));
    }
  }
  plan::assign_workspaces(plan, traffic);
  for (const Relay& relay : plan.relays) {
    for (const Tray& tray : relay.trays)
      plan.workspaces[plan.placements[tray.values[0]].buffer - plan.first_workspace].floats = 0;
  }
}

}  // namespace tailfuse::cpu
