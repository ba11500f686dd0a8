#include "cuda/schedule/schedule.h"

#include "cuda/schedule/storage.h"

namespace tailfuse::cuda {

namespace {

// A generic kernel of maps alone stores after all its loads, so it may finish a value in place.
plan::Traffic traffic_of(const ir::Graph& graph, const Stage& stage, bool is_generic) {
  const Node& first = graph[stage.seed];
  plan::Traffic traffic;
  std::vector<Id> whole;
  for (const Step& step : stage.steps) {
    if (step.stored) {
      const auto has_its_type = [&](Id id) { return graph[id].dtype == graph[step.node].dtype; };
      traffic.writes.push_back({step.node});
      std::ranges::copy_if(whole, std::back_inserter(traffic.writes.back().may_replace),
                           has_its_type);
    }
    if (!step.loaded) continue;
    traffic.reads.push_back(step.node);
    if (is_generic && first.kind() == Kind::map && graph[step.node].shape == first.shape)
      whole.push_back(step.node);
  }
  return traffic;
}

// Whether a generic stage can work the node out for each of its points. Only a stage's first op
// rejects data, so that the first-use check sees the very same values.
bool follows_in_stage(const ir::Graph& graph, const Node& first, const Node& node) {
  return (node.kind() == Kind::map || node.op == Op::cast) && node.shape == first.shape &&
         first.op != Op::index_put && !may_reject(graph, node);
}

}  // namespace

Schedule make_schedule(const ir::Graph& graph, const std::vector<Shape>& strides,
                       const Target& target, const Policy& policy) {
  Schedule schedule{
      .plan = plan::place_boundary(with_narrow_inputs(graph), strides, plan::Layouts::row_major)};
  plan::Plan& plan = schedule.plan;
  Progress progress{plan, plan::Agenda(plan.graph, absorb_casts(plan))};
  std::vector<plan::Traffic> traffic;
  while (const std::optional<Id> next = progress.agenda.next()) {
    const Id seed = *next;
    const Node& first = plan.graph[seed];
    auto& [tiling, rows] = schedule.kernels.emplace_back();
    if (ir::has_weights(first)) tiling = choose_tiling(progress, seed, target, policy);
    rows = choose_rows(progress, seed);
    const auto follows = [&](Id id) { return follows_in_stage(plan.graph, first, plan.graph[id]); };
    const Stage& stage = schedule.stages.emplace_back(tiling ? tiling->tail.stage
                                                      : rows ? rows->stage
                                                             : grow(progress, seed, follows));
    traffic.push_back(traffic_of(plan.graph, stage, !tiling && !rows));
    const bool waits = std::ranges::any_of(stage.steps, &Step::open);
    for (const Step& step : stage.steps) {
      if (computes(step)) progress.agenda.finish(step.node);
      Shape& own = plan.placements[step.node].strides;
      if (!step.stored || !own.empty()) continue;
      own = first.op == Op::linear ? dense_strides(plan.graph[step.node].shape)
                                   : plan::strides_for(plan, step.node, first.rank() - 1, waits);
    }
  }
  plan::assign_workspaces(plan, traffic);
  return schedule;
}

}  // namespace tailfuse::cuda
