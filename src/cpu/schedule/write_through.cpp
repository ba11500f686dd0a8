#include "cpu/schedule/passes.h"

#include <cmath>

namespace tailfuse::cpu {
namespace {

// The steps that take the contraction's place one after the other.
std::vector<int> chain_of(const Stage& stage) {
  std::vector<int> chain = {0};
  for (int s = 1; s < length(stage.steps); ++s) {
    if (stage.steps[s].overwrites == chain.back()) chain.push_back(s);
  }
  return chain;
}

bool is_used_once(const Stage& stage, int s) {
  Index uses = stage.steps[s].stored ? 1 : 0;
  for (const Step& step : stage.steps) uses += std::ranges::count(step.operands, s);
  return uses == 1;
}

// Where a map is a clamp between numbers, or a hard swish.
Clamp as_clamp(const ir::Graph& graph, const Node& node) {
  const auto number = [&](int operand) {
    const Node& bound = graph[node.operands[operand]];
    return bound.op == Op::constant ? static_cast<float>(bound.value) : NAN;
  };
  Clamp clamp{true, -INFINITY, INFINITY};
  if (node.op == Op::relu) {
    clamp.low = 0;
  } else if (node.op == Op::hardswish) {
    clamp.is_hardswish = true;
  } else if (node.op == Op::maximum) {
    clamp.low = number(1);
  } else if (node.op == Op::minimum) {
    clamp.high = number(1);
  } else if (node.op == Op::clamp) {
    clamp = {true, number(1), number(2)};
  } else {
    return {};
  }
  return std::isnan(clamp.low) || std::isnan(clamp.high) ? Clamp{} : clamp;
}

// Hands the micro-kernel an addend that lies as the result does.
void absorb_addend(const Schedule& plan, Step& sum, Stage& stage) {
  Contraction& contraction = stage.contraction.value();
  if (plan.graph[sum.node].op != Op::add || !is_used_once(stage, 0)) return;
  const int other = sum.operands[sum.operands[0] == 0 ? 1 : 0];
  Step& load = stage.steps[other];
  if (load.action != Action::load || load.domain != stage.domain || !is_used_once(stage, other) ||
      plan.placements[load.node].strides != contraction.through ||
      !plan.lies_in_cells(load.node, stage.lane_axis))
    return;
  contraction.finish.addend = other;
  load.absorbed = sum.absorbed = true;
}

}  // namespace

void absorb_clamp(const ir::Graph& graph, Stage& stage) {
  Finish& finish = stage.contraction.value().finish;
  const std::vector<int> chain = chain_of(stage);
  const int before = finish.addend < 0 ? 0 : 1;
  if (before + 1 >= length(chain) || !is_used_once(stage, chain[before])) return;
  Step& step = stage.steps[chain[before + 1]];
  const Method& method = stage.method();
  const bool may = method.through != Through::never || method.clamps_tiles;
  finish.clamp = may ? as_clamp(graph, graph[step.node]) : Clamp{};
  step.absorbed = finish.clamp.applies;
}

void write_through(const Schedule& plan, Stage& stage) {
  if (!stage.contraction) return;
  const std::vector<int> chain = chain_of(stage);
  Step& result = stage.steps[chain.back()];
  const auto is_stored = [&](int s) { return stage.steps[s].stored; };
  const Through through = stage.method().through;
  if (through != Through::never && result.stored && std::ranges::count_if(chain, is_stored) == 1 &&
      std::ranges::count(stage.steps, Action::window, &Step::action) == 0 &&
      plan.lies_in_cells(result.node, stage.lane_axis)) {
    result.in_memory = true;
    stage.contraction->through = plan.placements[result.node].strides;
    if (through == Through::adds_and_clamps && chain.size() > 1)
      absorb_addend(plan, stage.steps[chain[1]], stage);
  }
  absorb_clamp(plan.graph, stage);
}

}  // namespace tailfuse::cpu
