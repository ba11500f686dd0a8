#include "cpu/schedule/schedule.h"

#include <utility>

#include "budget/sums.h"
#include "cpu/kernels/bfloat16_unit.h"
#include "cpu/schedule/passes.h"
#include "cpu/schedule/precedents.h"

namespace tailfuse::cpu {
namespace {

// Through many norms by the batch, the budget's gains come out a hundred times the true ones or
// more. A forward pass that has those, and saves values, is surely being trained.
bool is_training_step(const ir::Graph& graph, Training training) {
  constexpr int kManyNorms = 8;
  int norms = 0;
  for (Id id = 0; id < graph.size(); ++id)
    norms += graph[id].op == Op::centred_variance && contains(graph[id].attributes.axes, 0) ? 1 : 0;
  return training.is_backward || (training.saved_outputs > 0 && norms >= kManyNorms);
}

Progress start(const Schedule& plan) {
  std::vector<bool> repeated = find_repeated_maps(plan);
  std::map<Id, Intake> intakes = find_intakes(plan, repeated);
  std::vector<Id> passive;
  for (Id id = 0; id < plan.graph.size(); ++id) {
    if (repeated[id]) passive.push_back(id);
  }
  for (const auto& [convolution, intake] : intakes)
    std::ranges::copy(intake.nodes, std::back_inserter(passive));
  return {std::move(repeated), std::move(intakes), plan::Agenda(plan.graph, passive)};
}

// Takes stages one at a time from the nodes whose operands are all in memory.
class Scheduler {
 public:
  explicit Scheduler(Schedule& plan)
      : plan_(plan), graph_(plan.graph), policy_(plan.policy), progress_(start(plan)) {
    double weights = 0;
    for (Id id = 0; id < graph_.size(); ++id) {
      if (ir::has_weights(graph_[id]))
        weights += real(element_count(graph_[graph_[id].operands[1]].shape));
    }
    plan.machine.cold_weights = weights * sizeof(float) > kSharedCacheBytes;
  }

  void run() {
    while (const std::optional<Id> seed = progress_.agenda.next()) {
      Stage stage = needs_routine(graph_[*seed]) ? routine_stage(*seed) : best_stage(*seed);
      for (const Step& step : stage.steps) {
        if (step.stored) place(stage, step);
        if (computes(step) && !progress_.repeated[step.node]) progress_.agenda.finish(step.node);
      }
      if (policy_.writes_through) write_through(plan_, stage);
      plan_.stages.push_back(std::move(stage));
    }
  }

 private:
  // Its result has its channels innermost if its first operand has.
  Stage routine_stage(Id id) {
    const Node& node = graph_[id];
    Stage stage{.domain = node.shape};
    for (const Id operand : node.operands) {
      if (graph_[operand].op != Op::constant) stage.steps.push_back({.node = operand});
    }
    if (has_intake(node.op)) {
      stage.intake = progress_.intakes.at(id);
      stage.lane_axis = 1;
      stage.steps[0].node = stage.intake.source;
    }
    stage.steps.push_back({.action = Action::routine, .node = id, .stored = true});
    if (Shape& strides = plan_.placements[id].strides; strides.empty()) {
      const Id first = stage.steps[0].node;
      const bool follows = first != id && node.rank() > 2 && graph_[first].rank() == node.rank() &&
                           graph_[first].shape[1] > 1 && plan_.placements[first].strides[1] == 1;
      strides = dense_strides(
          node.shape,
          (follows && node.op != Op::attend) || node.op == Op::max_pool_gradient ? 1 : -1);
    }
    return stage;
  }

  // Channels are padded to whole cells, so that tiles can lie in the workspace itself.
  void place(const Stage& stage, const Step& step) {
    plan::Placement& placement = plan_.placements[step.node];
    if (!placement.strides.empty() || stage.is_routine()) return;
    placement.strides = strides_in(plan_, stage, step.node);
    Shape shape = graph_[step.node].shape;
    if (stage.lane_axis != 1 || stage.rank() < 3 || shape[1] < kCell / 2 || step.open ||
        (std::ranges::any_of(stage.steps, &Step::open) && step.node >= plan_.last_contraction))
      return;
    placement.spare_channels = round_up(shape[1], kCell) - shape[1];
    shape[1] += placement.spare_channels;
    placement.strides = dense_strides(shape, 1);
  }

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

  // Weighs closing every reduction inside a tile against opening them from one of them on. What
  // a stage lacks of `whole` counts too.
  Stage best_reach(Id seed, const Stage& whole, bool is_planar) {
    // How results round depends on this choice, on the method, and on some tiles.
    const Machine all_cores = plan_.machine.with_all_cores();
    const auto finished = [&](Stage stage) {
      precedents_.choose(plan_, stage);
      if (stage.steps.size() < whole.steps.size() || std::ranges::any_of(stage.steps, &Step::open))
        stage.cycles += deferred_cycles(whole, stage, all_cores);
      return stage;
    };
    const Stage planar = is_planar ? fuse(plan_, progress_, seed, graph_.size(), true) : Stage{};
    const Stage& closed = is_planar ? planar : whole;
    Stage best = finished(closed);
    for (const Step& step : closed.steps) {
      if (step.action != Action::reduce || step.operands.size() > 1) continue;
      Stage open = finished(fuse(plan_, progress_, seed, step.node, is_planar));
      if (open.cycles < best.cycles) best = std::move(open);
    }
    return best;
  }

  // Later convolutions like their channels innermost, unless there are few.
  bool may_be_planar(const Stage& stage) const {
    constexpr Index kMostTerms = 2048;  // They make one serial sum.
    const Use use = policy_.use("planar");
    if (use == Use::never || !stage.contraction || stage.layer().is_linear ||
        !stage.intake.nodes.empty() || stage.layer().depth * stage.layer().taps > kMostTerms)
      return false;
    return use == Use::wherever_possible || std::ranges::all_of(stage.steps, [&](const Step& step) {
             const Shape& strides = plan_.placements[step.node].strides;
             return !step.stored || graph_[step.node].shape != stage.domain ||
                    (strides.empty() ? stage.domain[1] < kCell / 2
                                     : strides.back() == 1 || stage.domain[1] <= kCell / 2);
           });
  }

  Stage best_stage(Id seed) {
    const Stage whole = fuse(plan_, progress_, seed, graph_.size(), false);
    Stage best = best_reach(seed, whole, false);
    if (may_be_planar(whole) && !is_forced(best)) {
      Stage planar = best_reach(seed, whole, true);
      if (planar.cycles < best.cycles || policy_.use("planar") == Use::wherever_possible)
        best = std::move(planar);
    }
    tile_for_threads(plan_, plan_.machine, best);
    return best;
  }

  bool is_forced(const Stage& stage) const {
    return !policy_.forced.empty() &&
           std::ranges::any_of(offers(plan_, stage, policy_), &Offer::is_forced);
  }

  Schedule& plan_;
  const ir::Graph& graph_;
  const Policy& policy_;
  Progress progress_;
  Precedents precedents_;
};

}  // namespace

Schedule make_schedule(ir::Graph graph, const std::vector<Shape>& strides, const Machine& machine,
                       const Policy& policy) {
  auto merged = policy.use("merge_axes") != Use::never ? merge_axes(graph, strides) : std::nullopt;
  Schedule plan{
      plan::place_boundary(std::move(merged ? merged->graph : graph),
                           merged ? merged->strides : strides, plan::Layouts::channels_last),
      machine, policy};
  plan.summed = budget::summed_over_positions(plan.graph);
  plan.is_training_step = is_training_step(plan.graph, policy.training);
  Scheduler(plan).run();
  drop_unprofitable_methods(plan);
  find_relays(plan, policy.use("carry_rows"));
  assign_workspaces(plan);
  lay_out_with_bands(plan, machine.threads, policy.use("overwrite_input"));
  return plan;
}

const Bfloat16Unit* Schedule::unit_for(const Node& product) const {
  constexpr Index kLeastRows = 5;  // Fewer do not make up for rounding the other operand.
  if (product.precision != Dtype::bfloat16 || product.rank() < 2 ||
      product.shape.end()[-2] < kLeastRows)
    return nullptr;
  if (policy.use("amx") == Use::wherever_possible && machine.amx != nullptr &&
      machine.amx->is_granted())
    return machine.amx;
  const Use use = policy.use("bf16_dots");
  const bool pays = use == Use::if_it_pays && machine.dot_cycles() < 2;
  return pays || use == Use::wherever_possible ? machine.bf16_dots : nullptr;
}

// With a mask, the keys that a query does not see would have a say in its rounding.
bool Schedule::pairs_attention(Id id) const {
  constexpr Index kLeastTokens = 192;  // Fewer do not make up for packing the head.
  const Node& node = graph[id];
  const Shape& keys = graph[node.operands[1]].shape;
  if (!node.scoring.maps.empty() || unit_for(node) != nullptr || keys.back() % kCell != 0 ||
      node.shape.back() % kCell != 0 || node.shape.end()[-2] <= kCell)
    return false;
  const Use use = policy.use("paired_products");
  return use == Use::wherever_possible ||
         (use == Use::if_it_pays && machine.adds_apart && machine.vector_width == kCell &&
          !summed[id] && std::min(node.shape.end()[-2], keys.end()[-2]) >= kLeastTokens);
}

Shape strides_in(const Schedule& plan, const Stage& stage, Id id) {
  return plan::strides_for(plan, id, stage.lane_axis,
                           std::ranges::any_of(stage.steps, &Step::open));
}

}  // namespace tailfuse::cpu
