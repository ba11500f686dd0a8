#include "plan/plan.h"

#include <utility>

#include "plan/algorithm.h"
#include "plan/bands.h"
#include "plan/fusion.h"
#include "plan/heads.h"
#include "plan/memory_cost.h"
#include "plan/placement.h"
#include "plan/step_down.h"
#include "plan/tiling.h"
#include "plan/workspaces.h"
#include "plan/write_through.h"

namespace tailfuse::plan {
namespace {

using ir::Id;
using ir::Kind;

Progress start(const Plan& plan) {
  std::map<Id, Head> heads = find_heads(plan);
  std::vector<Id> in_heads;
  for (const auto& [convolution, head] : heads)
    std::ranges::copy(head.nodes, std::back_inserter(in_heads));
  return {std::move(heads), Agenda(plan.graph, in_heads)};
}

// Takes stages one at a time from the nodes whose operands are all in memory.
class Scheduler {
 public:
  explicit Scheduler(Plan& plan)
      : plan_(plan), graph_(plan.graph), policy_(plan.policy), progress_(start(plan)) {
    double weights = 0;
    for (Id id = 0; id < graph_.size(); ++id) {
      if (graph_[id].kind() == Kind::contraction)
        weights += real(element_count(graph_[graph_[id].operands[1]].shape));
    }
    plan.machine.cold_weights = weights * sizeof(float) > kSharedCacheBytes;
  }

  void run() {
    while (const std::optional<Id> seed = progress_.agenda.next()) {
      Stage stage = best_stage(*seed);
      for (const Step& step : stage.steps) {
        if (step.stored) plan_.placements[step.node].strides = strides_in(plan_, stage, step.node);
        if (computes(step)) progress_.agenda.finish(step.node);
      }
      if (policy_.writes_through) write_through(plan_, stage);
      plan_.stages.push_back(std::move(stage));
    }
  }

 private:
  // What the steps of `whole` that `part` lacks will cost in later stages.
  double deferred_cycles(const Stage& whole, const Stage& part, const Machine& machine) const {
    constexpr double kCyclesPerStage = 10000;
    double floats = 0;
    for (const Step& step : whole.steps) {
      const auto kept = std::ranges::find(part.steps, step.node, &Step::node);
      const auto size = static_cast<double>(element_count(graph_[step.node].shape));
      if (kept == part.steps.end()) {
        floats += size * (step.stored ? 2 : 0.25);
      } else if (kept->stored && !step.stored) {
        floats += size;
      }
    }
    return kCyclesPerStage + sweep_cycles(floats, machine);
  }

  // Weighs closing every reduction inside a tile against opening them from one of them on.
  Stage best_stage(Id seed) const {
    // How results round depends on this choice, on the algorithm, and on some tiles.
    const Machine all_cores = plan_.machine.with_all_cores();
    Stage closed = fuse(plan_, progress_, seed, graph_.size());
    std::optional<Stage> best;
    for (const Step& step : closed.steps) {
      if (step.action != Action::reduce || step.operands.size() > 1) continue;
      Stage open = fuse(plan_, progress_, seed, step.node);
      choose_algorithm(plan_, all_cores, policy_, open);
      open.cycles += deferred_cycles(closed, open, all_cores);
      if (!best || open.cycles < best->cycles) best = std::move(open);
    }
    choose_algorithm(plan_, all_cores, policy_, closed);
    if (best && best->cycles < closed.cycles) return *best;
    tile_for_threads(plan_, plan_.machine, closed);
    return closed;
  }

  Plan& plan_;
  const ir::Graph& graph_;
  const Policy& policy_;
  Progress progress_;
};

}  // namespace

Plan make_plan(const ir::Graph& graph, const std::vector<Shape>& strides, const Machine& machine,
               const Policy& policy) {
  Plan plan = place_boundary(graph, strides, Layouts::channels_last);
  plan.machine = machine;
  plan.policy = policy;
  Scheduler(plan).run();
  drop_unprofitable_algorithms(plan);
  assign_workspaces(plan);
  lay_out_with_bands(plan, machine.threads, policy.overwrite_input);
  return plan;
}

}  // namespace tailfuse::plan
