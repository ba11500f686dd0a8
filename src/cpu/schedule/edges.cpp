// A value that rounds to the wrong side of a gate's edge has another gradient altogether, and a
// fast method makes that a few times as likely. Among many values that evens out against eager's
// own. Among a few million, a single one decides whether the gradient keeps its rule.
#include "cpu/schedule/passes.h"

namespace tailfuse::cpu {
namespace {

bool has_edge(Op op, int operand) {
  constexpr std::array kKinked = {
      Op::relu,     Op::leaky_relu, Op::abs,        Op::clamp,     Op::minimum,
      Op::maximum,  Op::threshold,  Op::hardshrink, Op::hardswish, Op::hardsigmoid,
      Op::max_pool, Op::min_pool,   Op::max,        Op::min,       Op::adaptive_max_pool};
  if (op == Op::pass_above || op == Op::leak_below) return operand > 0;
  if (op == Op::max_pool_gradient) return operand == 0;
  return ir::info(op).has(ir::kCompares) || std::ranges::count(kKinked, op) > 0;
}

// The nodes that lead to an edge, with no contraction in between.
std::vector<bool> steering_nodes(const ir::Graph& graph) {
  std::vector<bool> steers(graph.size());
  for (Id id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    for (int i = 0; i < length(node.operands); ++i) {
      if ((steers[id] && node.kind() != Kind::contraction) || has_edge(node.op, i))
        steers[node.operands[i]] = true;
    }
  }
  return steers;
}

bool saves_whole_result(const Schedule& plan, const Stage& stage) {
  return std::ranges::any_of(stage.steps, [&](const Step& step) {
    return step.stored && plan.graph[step.node].shape == stage.domain &&
           plan.placements[step.node].buffer < plan.first_workspace &&
           plan.placements[step.node].buffer >= 0;
  });
}

}  // namespace

std::vector<int> stages_at_edges(const Schedule& plan) {
  constexpr Index kFewValues = Index{1} << 22;
  constexpr Index kShortSum = 256;  // A fast method saves little on it, and errs the more.
  const auto [is_backward, saved_outputs] = plan.policy.training;
  if (!is_backward && saved_outputs == 0) return {};
  const std::vector<bool> steers = steering_nodes(plan.graph);
  std::vector<int> found;
  Index values = 0;
  for (int s = 0; s < length(plan.stages); ++s) {
    const Stage& stage = plan.stages[s];
    if (!stage.contraction || !steers[stage.steps[0].node]) continue;
    values += element_count(stage.domain);
    // In a backward pass, such a layer is one of the forward pass's that was not saved.
    if (stage.is_fast() &&
        (is_backward ? direct_terms(stage) <= kShortSum : saves_whole_result(plan, stage)))
      found.push_back(s);
  }
  return is_backward || values <= kFewValues ? found : std::vector<int>{};
}

}  // namespace tailfuse::cpu
