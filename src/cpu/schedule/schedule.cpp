#include "cpu/schedule/schedule.h"

#include <utility>

#include "cpu/schedule/passes.h"

namespace tailfuse::cpu {
namespace {

Progress start(const Schedule& plan) {
  std::map<Id, Intake> intakes = find_intakes(plan);
  std::vector<Id> in_intakes;
  for (const auto& [convolution, intake] : intakes)
    std::ranges::copy(intake.nodes, std::back_inserter(in_intakes));
  return {std::move(intakes), plan::Agenda(plan.graph, in_intakes)};
}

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
    if (has_halos || result.open || result.domain != stage.domain) continue;
    for (int j = 0; j < i; ++j) {
      const Step& step = stage.steps[j];
      if (step.action == Action::load && step.domain == stage.domain && last_use[j] <= i &&
          std::ranges::count(around, step.node) == 0 && (!result.in_memory || step.absorbed))
        traffic.writes.back().may_replace.push_back(step.node);
    }
  }
  return traffic;
}

// Takes stages one at a time from the nodes whose operands are all in memory.
class Scheduler {
 public:
  explicit Scheduler(Schedule& plan)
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
    const Coefficients& k = *machine.costs;
    double floats = 0;
    for (const Step& step : whole.steps) {
      const auto kept = std::ranges::find(part.steps, step.node, &Step::node);
      const auto size = static_cast<double>(element_count(graph_[step.node].shape));
      if (kept == part.steps.end()) {
        floats += size * (step.stored ? 2 : k.stage.deferred);
      } else if (kept->stored && !step.stored) {
        floats += size;
      }
    }
    return k.stage.start + floats / kCell * k.memory.line / machine.threads;
  }

  // Weighs closing every reduction inside a tile against opening them from one of them on.
  Stage best_stage(Id seed) const {
    // How results round depends on this choice, on the method, and on some tiles.
    const Machine all_cores = plan_.machine.with_all_cores();
    Stage closed = fuse(plan_, progress_, seed, graph_.size());
    std::optional<Stage> best;
    for (const Step& step : closed.steps) {
      if (step.action != Action::reduce || step.operands.size() > 1) continue;
      Stage open = fuse(plan_, progress_, seed, step.node);
      choose_method(plan_, all_cores, policy_, open);
      open.cycles += deferred_cycles(closed, open, all_cores);
      if (!best || open.cycles < best->cycles) best = std::move(open);
    }
    choose_method(plan_, all_cores, policy_, closed);
    if (best && best->cycles < closed.cycles) return *best;
    tile_for_threads(plan_, plan_.machine, closed);
    return closed;
  }

  Schedule& plan_;
  const ir::Graph& graph_;
  const Policy& policy_;
  Progress progress_;
};

}  // namespace

Schedule make_schedule(const ir::Graph& graph, const std::vector<Shape>& strides,
                       const Machine& machine, const Policy& policy) {
  Schedule plan{plan::place_boundary(graph, strides, plan::Layouts::channels_last), machine,
                policy};
  Scheduler(plan).run();
  drop_unprofitable_methods(plan);
  std::vector<plan::Traffic> traffic;
  traffic.reserve(plan.stages.size());
  for (const Stage& stage : plan.stages) traffic.push_back(traffic_of(plan.graph, stage));
  plan::assign_workspaces(plan, traffic);
  lay_out_with_bands(plan, machine.threads, policy.use("overwrite_input"));
  return plan;
}

Shape strides_in(const Schedule& plan, const Stage& stage, Id id) {
  return plan::strides_for(plan, id, stage.lane_axis,
                           std::ranges::any_of(stage.steps, &Step::open));
}

}  // namespace tailfuse::cpu
