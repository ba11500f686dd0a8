#include "cuda/schedule/schedule.h"

#include "plan/placement.h"
#include "plan/workspaces.h"

namespace tailfuse::cuda {

using ir::Id;
using ir::Kind;

Schedule make_schedule(const ir::Graph& graph, const std::vector<Shape>& strides,
                       const Target& target, const Settings& settings) {
  Schedule schedule{.plan = plan::place_boundary(graph, strides, plan::Layouts::row_major)};
  plan::Plan& plan = schedule.plan;
  Progress progress{plan, plan::Agenda(plan.graph)};
  while (const std::optional<Id> next = progress.agenda.next()) {
    const Id seed = *next;
    const ir::Node& first = plan.graph[seed];
    std::optional<Tiling>& tiling = schedule.tilings.emplace_back();
    if (first.kind() == Kind::contraction) tiling = choose_tiling(progress, seed, target, settings);
    const std::optional<RowStage>& rows = schedule.rows.emplace_back(choose_rows(progress, seed));
    const auto follows = [&](Id id) {
      return plan.graph[id].kind() == Kind::map && plan.graph[id].shape == first.shape;
    };
    const plan::Stage& stage = plan.stages.emplace_back(tiling ? tiling->tail.stage
                                                        : rows ? rows->stage
                                                               : grow(progress, seed, follows));
    for (const plan::Step& step : stage.steps) {
      if (computes(step)) progress.agenda.finish(step.node);
      Shape& own = plan.placements[step.node].strides;
      if (!step.stored || !own.empty()) continue;
      own = first.op == ir::Op::linear ? dense_strides(plan.graph[step.node].shape)
                                       : plan::strides_in(plan, stage, step.node);
    }
  }
  plan::assign_workspaces(plan);
  return schedule;
}

Id head(const plan::Stage& stage) { return std::ranges::find_if(stage.steps, computes)->node; }

}  // namespace tailfuse::cuda
