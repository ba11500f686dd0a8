#include "plan/algorithm.h"

#include <cmath>

#include "plan/contraction_cost.h"
#include "plan/step_down.h"
#include "plan/strassen.h"
#include "plan/tiling.h"

namespace tailfuse::plan {
namespace {

// A block's rows are read where they lie, and its tiles may not overlap.
bool suits_blocks(const Plan& plan, const Stage& stage) {
  const ir::Node& node = plan.graph[stage.steps[0].node];
  const auto has_contiguous_rows = [&](int operand) {
    return plan.placements[node.operands[operand]].strides.back() == 1;
  };
  return node.op == ir::Op::linear && has_contiguous_rows(0) && has_contiguous_rows(1) &&
         std::ranges::find(stage.steps, Action::window, &Step::action) == stage.steps.end();
}

// The micro-kernels want the channels side by side, and all but the usual one read whole cells.
bool may_read_in_place(const Plan& plan, const Stage& stage) {
  const Contraction& contraction = stage.contraction.value();
  const bool whole_cells =
      contraction.depth == 1 && contraction.group_channels == 1 && contraction.groups % kLanes == 0;
  return stage.head.nodes.empty() && plan.graph[stage.steps[0].node].op != ir::Op::linear &&
         plan.placements[stage.head.source].strides[1] == 1 &&
         (contraction.lanes == Lanes::outputs ||
          (contraction.lanes == Lanes::inputs ? contraction.depth % kLanes == 0 : whole_cells));
}

// Tiling every form would take too long. Keeps the most promising few with a direct axis and
// without, of those that may take less than `limit`.
void keep_promising_forms(std::vector<Contraction>& algorithms, const Stage& stage,
                          const Machine& machine, double limit) {
  constexpr int kOfEachKind = 5;
  std::vector<std::pair<double, Contraction>> ranked;
  ranked.reserve(algorithms.size());
  for (Contraction& each : algorithms)
    ranked.emplace_back(rough_winograd_cycles(stage, each.winograd, machine), std::move(each));
  std::ranges::stable_sort(ranked, {}, &decltype(ranked)::value_type::first);
  algorithms.clear();
  std::array<int, 2> kept{};
  for (auto& [cycles, each] : ranked) {
    int& count = kept[std::ranges::any_of(each.winograd, &WinogradAxis::direct) ? 1 : 0];
    if (cycles < limit && count++ < kOfEachKind) algorithms.push_back(std::move(each));
  }
}

}  // namespace

std::vector<Contraction> fast_algorithms(const Plan& plan, const Stage& stage,
                                         const Policy& policy) {
  const Contraction direct = stage.contraction.value().as_direct();
  std::vector<Contraction> algorithms;
  // One that is forced shuts out the other.
  const Use firmest = std::max(policy.strassen, policy.stream_weights);
  if (firmest != Use::never && suits_blocks(plan, stage)) {
    for (int levels = 1; policy.strassen == firmest && levels <= kMostStrassenLevels; ++levels)
      algorithms.emplace_back(direct).strassen_levels = levels;
    if (policy.stream_weights == firmest) algorithms.emplace_back(direct).streams_weights = true;
  }
  if (policy.winograd != Use::never &&
      (direct.groups == 1 || direct.group_channels % kLanes == 0)) {
    for (std::vector<WinogradAxis>& form : winograd_forms(stage.steps[0].sliding))
      algorithms.emplace_back(direct).winograd = std::move(form);
  }
  std::erase_if(algorithms, [&](const Contraction& algorithm) {
    return relative_error(stage, algorithm) > policy.most_error;
  });
  return algorithms;
}

void choose_algorithm(const Plan& plan, const Machine& machine, const Policy& policy,
                      Stage& stage) {
  if (!stage.contraction) return choose_tile(plan, machine, stage);
  const ir::Graph& graph = plan.graph;
  const ir::Node& node = graph[stage.steps[0].node];
  stage.contraction->frozen =
      policy.frozen && graph[graph.view_root(node.operands[1])].op == ir::Op::param;
  const bool is_linear = node.op == ir::Op::linear;
  const auto choose_direct = [&](Stage& each) {
    Contraction& contraction = each.contraction.value();
    const bool in_place = may_read_in_place(plan, each);
    contraction.in_place = in_place ? plan.placements[each.head.source].strides : Shape{};
    contraction.fetches_input =
        in_place && node.op == ir::Op::conv && node.attributes.stride.back() > 1;
    choose_tile(plan, machine, each);
  };
  choose_direct(stage);
  if (!is_linear && node.attributes.groups == 1 && node.shape[1] <= kMostNarrowChannels) {
    Stage narrow = stage;
    narrow.contraction.value().lanes = Lanes::inputs;
    choose_direct(narrow);
    if (narrow.cycles < stage.cycles) stage = std::move(narrow);
  }

  const Use use = is_linear ? std::max(policy.strassen, policy.stream_weights) : policy.winograd;
  double least = use == Use::wherever_possible ? INFINITY : stage.cycles;
  std::vector<Contraction> algorithms = fast_algorithms(plan, stage, policy);
  if (!is_linear) keep_promising_forms(algorithms, stage, machine, least * machine.threads);
  Stage trial = stage;
  for (Contraction& algorithm : algorithms) {
    trial.contraction = std::move(algorithm);
    choose_tile(plan, machine, trial);
    if (trial.cycles >= least) continue;
    least = trial.cycles;
    stage = trial;
  }
}

}  // namespace tailfuse::plan
