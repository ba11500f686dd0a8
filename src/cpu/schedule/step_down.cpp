#include "cpu/schedule/passes.h"

namespace tailfuse::cpu {
namespace {

// A forced algorithm steps down like any other.
Policy unforced(Policy policy) {
  for (const Algorithm& algorithm : algorithms()) {
    if (algorithm.is_fast && policy.use(algorithm.option) == Use::wherever_possible)
      policy.forced.erase(algorithm.option);
  }
  return policy;
}

Stage with_method_within(const Schedule& plan, Stage stage, double most_error,
                         bool takes_any_tiles) {
  Policy policy = most_error > 0 ? plan.policy : unforced(plan.policy);
  policy.most_error = most_error;
  policy.takes_any_tiles = takes_any_tiles;
  choose_method(plan, plan.machine.with_all_cores(), policy, stage);
  tile_for_threads(plan, plan.machine, stage);
  return stage;
}

}  // namespace

Index direct_terms(const Stage& stage) {
  Index terms = stage.layer().depth;
  for (const Sliding& sliding : stage.steps[0].sliding) terms *= sliding.most_taps();
  return terms;
}

double gentle_error(const Stage& stage) {
  constexpr Index kLongestSerialSum = 1024;
  return sum_error(
      std::min(direct_terms(stage), stage.has_blocks() ? kPassDepth : kLongestSerialSum));
}

std::vector<double> lesser_errors(const Schedule& plan, const Stage& stage) {
  std::vector<double> errors;
  for (const Offer& offer : offers(plan, stage, unforced(plan.policy))) {
    for (const auto& method : offer.methods) errors.push_back(method->error);
  }
  std::ranges::sort(errors);
  return errors;
}

Stage step_down(const Schedule& plan, const Stage& stage, double most_error) {
  Stage lower = with_method_within(plan, stage, most_error, true);
  if (!stage.bands.empty()) {
    // The bands are runs of the old tasks. Any convolution works on any tiles.
    Stage banded = stage;
    banded.contraction = std::move(lower.contraction);
    lower = std::move(banded);
  }
  if (plan.policy.writes_through) absorb_clamp(plan.graph, lower);
  return lower;
}

void drop_unprofitable_methods(Schedule& plan) {
  constexpr double kSmallShare = 0.1;
  const auto& k = plan.machine.costs->stage;
  const Policy& policy = plan.policy;
  if (unforced(policy).forced != policy.forced) return;
  for (const int s : stages_at_edges(plan)) {
    Stage& stage = plan.stages[s];
    stage = with_method_within(plan, stage, 0, false);
    if (policy.writes_through) write_through(plan, stage);
  }
  if (plan.is_training_step) return;
  const ir::Graph& graph = plan.graph;
  std::vector<bool> is_fast(graph.size());
  for (const Stage& stage : plan.stages) {
    if (stage.is_fast()) is_fast[stage.steps[0].node] = true;
  }
  Id first_kept = graph.size();
  std::vector<bool> is_normalised(graph.size());  // It, or something made from it.
  double fast_flops = 0;
  double all_flops = 0;
  double profit = 0;  // Of keeping them from here on, over keeping them from `first_kept` on.
  for (Id id = graph.size() - 1; id >= 0; --id) {
    for (const Id operand : graph[id].operands) {
      if (is_normalised[id] || graph[id].op == Op::centred_variance) is_normalised[operand] = true;
    }
    if (!graph[id].operands.empty()) profit -= k.budget * plan.machine.cores;
    const double flops = graph[id].kind() == Kind::contraction ? ir::flops(graph, graph[id]) : 0;
    all_flops += flops;
    fast_flops += is_fast[id] ? flops : 0;
    profit += is_fast[id] ? k.saved * flops : 0;
    if (profit <= 0) continue;
    first_kept = id;
    profit = 0;
  }
  for (Stage& stage : plan.stages) {
    if (!stage.is_fast()) continue;
    const Id id = stage.steps[0].node;
    double most = id < first_kept ? 0 : INFINITY;
    if (id >= first_kept && is_normalised[id])
      most = fast_flops < kSmallShare * all_flops ? 0 : stage.method().error_before_norm;
    if (stage.method().error <= most) continue;
    stage = with_method_within(plan, stage, most, false);
    if (policy.writes_through) write_through(plan, stage);
  }
}

}  // namespace tailfuse::cpu
