#include "plan/step_down.h"

#include <cmath>

#include "plan/algorithm.h"
#include "plan/tiling.h"
#include "plan/write_through.h"

namespace tailfuse::plan {
namespace {

constexpr double kErrorPerRootOfTerms = 1.9e-8;
// Each level of Strassen's multiplies the variance of the error by six, at worst.
constexpr double kGrowthPerLevel = 2.45;

Index most_taps(const Sliding& sliding) { return ceil_div(sliding.kernel, sliding.tap_step()); }

// A forced algorithm steps down like any other.
Policy unforced(Policy policy) {
  for (Use* use : {&policy.winograd, &policy.strassen}) *use = std::min(*use, Use::if_it_pays);
  return policy;
}

}  // namespace

double sum_error(Index terms) {
  return kErrorPerRootOfTerms * std::sqrt(static_cast<double>(terms + 8));
}

double relative_error(const Stage& stage, const Contraction& algorithm) {
  if (!algorithm.is_fast()) return 0;
  Index terms = algorithm.depth;
  for (int a = 0; a < length(algorithm.winograd); ++a) {
    const WinogradAxis& axis = algorithm.winograd[a];
    terms *= axis.direct ? most_taps(stage.steps[0].sliding[a]) : axis.chunks;
  }
  return sum_error(std::min(terms, kPassDepth)) * error_growth(algorithm.winograd) *
         std::pow(kGrowthPerLevel, algorithm.strassen_levels);
}

double gentle_error(const Stage& stage) {
  constexpr Index kLongestSerialSum = 1024;
  Index terms = stage.contraction.value().depth;
  for (const Sliding& sliding : stage.steps[0].sliding) terms *= most_taps(sliding);
  return sum_error(std::min(terms, stage.has_blocks() ? kPassDepth : kLongestSerialSum));
}

std::vector<double> lesser_errors(const Plan& plan, const Stage& stage) {
  std::vector<double> errors = {0};
  for (const Contraction& algorithm : fast_algorithms(plan, stage, unforced(plan.policy)))
    errors.push_back(relative_error(stage, algorithm));
  std::ranges::sort(errors);
  return errors;
}

Stage step_down(const Plan& plan, const Stage& stage, double most_error) {
  Policy policy = most_error > 0 ? plan.policy : unforced(plan.policy);
  policy.most_error = most_error;
  Stage lower = stage;
  lower.contraction = stage.contraction.value().as_direct();
  choose_algorithm(plan, plan.machine.with_all_cores(), policy, lower);
  if (stage.bands.empty()) {
    tile_for_threads(plan, plan.machine, lower);
    return lower;
  }
  // The bands are runs of the old tasks. Any convolution works on any tiles.
  Stage banded = stage;
  banded.contraction = std::move(lower.contraction);
  return banded;
}

void drop_unprofitable_algorithms(Plan& plan) {
  constexpr double kCyclesSavedPerFlop = 0.01;
  constexpr double kCyclesPerNode = 1500;  // On one core, while the others wait.
  constexpr double kSmallShare = 0.1;
  const Policy& policy = plan.policy;
  if (std::max(policy.winograd, policy.strassen) == Use::wherever_possible) return;
  const ir::Graph& graph = plan.graph;
  std::vector<bool> is_fast(graph.size());
  for (const Stage& stage : plan.stages) {
    if (stage.is_fast()) is_fast[stage.steps[0].node] = true;
  }
  ir::Id first_kept = graph.size();
  std::vector<bool> is_normalised(graph.size());  // It, or something made from it.
  double fast_flops = 0;
  double all_flops = 0;
  double profit = 0;  // Of keeping them from here on, over keeping them from `first_kept` on.
  for (ir::Id id = graph.size() - 1; id >= 0; --id) {
    for (const ir::Id operand : graph[id].operands) {
      if (is_normalised[id] || graph[id].op == ir::Op::centred_variance)
        is_normalised[operand] = true;
    }
    if (!graph[id].operands.empty()) profit -= kCyclesPerNode * plan.machine.cores;
    const double flops =
        graph[id].kind() == ir::Kind::contraction ? ir::flops(graph, graph[id]) : 0;
    all_flops += flops;
    fast_flops += is_fast[id] ? flops : 0;
    profit += is_fast[id] ? kCyclesSavedPerFlop * flops : 0;
    if (profit <= 0) continue;
    first_kept = id;
    profit = 0;
  }
  for (Stage& stage : plan.stages) {
    if (!stage.is_fast()) continue;
    const ir::Id id = stage.steps[0].node;
    const bool saves_little =
        stage.contraction.value().strassen_levels == 1 || fast_flops < kSmallShare * all_flops;
    if (id >= first_kept && !(saves_little && is_normalised[id])) continue;
    stage = step_down(plan, stage, 0);
    if (policy.writes_through) write_through(plan, stage);
  }
}

}  // namespace tailfuse::plan
