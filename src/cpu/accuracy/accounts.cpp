#include "cpu/accuracy/accounts.h"

#include <cmath>
#include <optional>
#include <set>

namespace tailfuse::cpu {
namespace {

// Reading weights may take some 1% of a call.
constexpr double kFlopsPerWeightRead = 40000;
constexpr double kWeightsAlwaysRead = 1 << 14;

// The largest of so many normal numbers rarely goes further.
double deviations_to_cover(const ir::Graph& graph, const std::vector<Id>& outputs) {
  double count = 1;
  for (const Id id : outputs) count += static_cast<double>(element_count(graph[id].shape));
  return std::clamp(std::sqrt(2 * std::log(count)) + 0.5, 4.0, 6.0);
}

// Where a value can first be read: inside this stage, or else in memory before it.
struct Birth {
  int stage = 0;
  std::optional<int> step{};
  std::optional<int> in_intake{};

  int in_memory() const { return stage + (step ? 1 : 0); }
};

std::vector<Birth> births(const Schedule& plan) {
  std::vector<Birth> found(plan.graph.size());
  for (int s = 0; s < length(plan.stages); ++s) {
    const Stage& stage = plan.stages[s];
    for (int i = 0; i < length(stage.intake.nodes); ++i)
      found[stage.intake.nodes[i]] = {.stage = s, .in_intake = i};
    for (int i = 0; i < length(stage.steps); ++i) {
      const Step& step = stage.steps[i];
      if (computes(step))
        found[step.node] = step.open || stage.is_routine() ? Birth{s + 1} : Birth{s, i};
    }
  }
  for (Id id = 0; id < plan.graph.size(); ++id) {
    const Node& node = plan.graph[id];
    if (node.kind() != Kind::view && node.kind() != Kind::join) continue;
    for (const Id operand : node.operands)
      found[id].stage = std::max(found[id].stage, found[operand].in_memory());
  }
  return found;
}

}  // namespace

Accounts::Accounts(const Schedule& plan, const Kernels& kernels) : rounds(plan.stages.size() + 1) {
  const ir::Graph& graph = plan.graph;
  const int unjudged = plan.policy.training.saved_outputs + (plan.policy.probed ? 1 : 0);
  std::vector<Id> fast;
  double flops = 0;
  for (const Stage& stage : plan.stages) {
    const Id id = stage.steps[0].node;
    if (!stage.contraction) continue;
    flops += ir::flops(graph, graph[id]);
    if (stage.is_fast() && !plan.is_training_step) fast.push_back(id);
    if (graph[id].folding.growth > 0) folds.push_back({id});
  }
  fast_layers = length(fast);
  if (empty()) return;
  const auto trace = [&] {
    std::vector<Id> origins = fast;
    for (const Fold fold : folds) origins.push_back(fold.node);
    paths = budget::find_paths(graph, origins,
                               {graph.outputs().begin(), graph.outputs().end() - unjudged});
  };
  trace();
  const auto is_harmless = [&](Fold fold) {
    return graph[fold.node].folding.gentle && !paths.patterned[fold.node];
  };
  if (std::erase_if(folds, is_harmless) > 0) trace();
  if (empty()) return;
  deviations = deviations_to_cover(graph, paths.outputs);

  std::set<Id> weighed;
  for (const budget::Link& link : paths.links) {
    if (link.weighted) weighed.insert(link.user);
  }
  for (Fold& fold : folds) {
    fold.gauge = length(paths.gauges);
    paths.gauges.push_back({graph[fold.node].operands[0]});
    weighed.insert(fold.node);
  }

  const std::vector<Birth> born = births(plan);
  for (int gauge = 0; gauge < length(paths.gauges); ++gauge) {
    const auto [id, axis] = paths.gauges[gauge];
    meters.emplace_back(kernels, graph[id].shape, axis);
    Round& round = rounds[born[id].stage];
    if (const auto step = born[id].step) {
      round.in_tiles.push_back({gauge, *step});
    } else if (const auto index = born[id].in_intake) {
      round.in_intake.push_back({gauge, *index});
    } else {
      round.in_memory.push_back(gauge);
    }
  }
  for (const budget::Link& link : paths.links) {
    const Id id = link.user;
    const plan::Placement& placement = plan.placements[id];
    const auto [stage, step, in_intake] = born[id];
    if (link.shut && in_intake && paths.axes[id] == 1 && paths.mixed[id] &&
        plan.relay_of(stage) == nullptr && plan.stages[stage].lane_axis == 1)
      rounds[stage].gates.push_back({id, OpenMeter(graph[id].shape, 1), in_intake});
    if (link.shut && step && plan.stages[stage].steps[*step].stored && paths.axes[id] >= 0 &&
        placement.channel_offsets.empty() && paths.mixed[id] &&
        (plan.relay_of(stage) == nullptr || plan.relay_of(stage)->last == stage)) {
      rounds[stage + 1].gates.push_back({id, OpenMeter(graph[id].shape, paths.axes[id])});
    }
  }
  double weights = 0;
  for (const Id id : weighed) {
    rounds[born[graph[id].operands[1]].in_memory()].weights.push_back(id);
    weights += static_cast<double>(element_count(graph[graph[id].operands[1]].shape));
  }
  weight_share = std::max(flops / kFlopsPerWeightRead, kWeightsAlwaysRead) / std::max(weights, 1.0);
}

}  // namespace tailfuse::cpu
