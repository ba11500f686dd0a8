#include "cuda/schedule.h"

#include "plan/placement.h"
#include "plan/workspaces.h"

namespace tailfuse::cuda {
namespace {

using ir::Id;
using ir::Kind;

// The next node whose operands are all in memory, or -1. Contractions wait for all else, so that
// their tails find their other operands ready.
Id next_seed(Progress& progress) {
  const ir::Graph& graph = progress.plan.graph;
  Id contraction = -1;
  for (Id id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    if (progress.done[id] ||
        !std::ranges::all_of(node.operands, [&](Id operand) { return progress.done[operand]; }))
      continue;
    if (node.operands.empty() || node.kind() == Kind::view || node.kind() == Kind::join) {
      progress.done[id] = true;
    } else if (node.kind() != Kind::contraction) {
      return id;
    } else if (contraction < 0) {
      contraction = id;
    }
  }
  return contraction;
}

}  // namespace

Schedule make_schedule(const ir::Graph& graph, const std::vector<Shape>& strides,
                       const Target& target, const Settings& settings) {
  Schedule schedule{.plan = plan::place_boundary(graph, strides, plan::Layouts::row_major),
                    .tilings = {}};
  plan::Plan& plan = schedule.plan;
  Progress progress{plan, plan.graph.users(), std::vector<bool>(plan.graph.size())};
  for (Id seed = next_seed(progress); seed >= 0; seed = next_seed(progress)) {
    const ir::Node& first = plan.graph[seed];
    std::optional<Tiling>& tiling = schedule.tilings.emplace_back();
    if (first.kind() == Kind::contraction) tiling = choose_tiling(progress, seed, target, settings);
    const auto follows = [&](Id id) {
      return plan.graph[id].kind() == Kind::map && plan.graph[id].shape == first.shape;
    };
    const plan::Stage& stage =
        plan.stages.emplace_back(tiling ? tiling->tail.stage : grow(progress, seed, follows));
    for (const plan::Step& step : stage.steps) {
      progress.done[step.node] = true;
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
