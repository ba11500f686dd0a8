#include "cpu/schedule/passes.h"

#include <cmath>

namespace tailfuse::cpu {
namespace {

// The steps that take the contraction's place one after the other, up to one that is stored.
std::vector<int> chain_to_store(const Stage& stage) {
  std::vector<int> chain = {0};
  for (int s = 1; s < length(stage.steps); ++s) {
    if (stage.steps[s].overwrites == chain.back()) chain.push_back(s);
  }
  const auto is_stored = [&](int s) { return stage.steps[s].stored; };
  return std::ranges::count_if(chain, is_stored) == 1 && is_stored(chain.back())
             ? chain
             : std::vector<int>{};
}

// Hands the micro-kernel an addend that lies as the result does, and then a clamp between numbers.
void absorb(const Schedule& plan, const std::vector<int>& chain, Stage& stage) {
  Contraction& contraction = stage.contraction.value();
  Finish& finish = contraction.finish;
  const auto is_used_once = [&](int s) {
    Index uses = 0;
    for (const Step& step : stage.steps) uses += std::ranges::count(step.operands, s);
    return uses == 1;
  };
  for (int i = 1; i < length(chain) && is_used_once(chain[i - 1]) && !finish.clamp.applies; ++i) {
    Step& step = stage.steps[chain[i]];
    const Node& node = plan.graph[step.node];
    const auto is_number = [&](int operand) {
      const Node& bound = plan.graph[node.operands[operand]];
      return bound.op == Op::constant && !std::isnan(bound.value);
    };
    if (node.op == Op::add && i == 1 && stage.method().through == Through::adds_and_clamps) {
      const int other = step.operands[step.operands[0] == 0 ? 1 : 0];
      Step& load = stage.steps[other];
      if (load.action != Action::load || load.domain != stage.domain || !is_used_once(other) ||
          plan.placements[load.node].strides != contraction.through ||
          !plan.lies_in_cells(load.node, stage.lane_axis))
        return;
      finish.addend = other;
      load.absorbed = true;
    } else if (node.op == Op::relu) {
      finish.clamp = {true, 0, INFINITY};
    } else if (node.op == Op::clamp && is_number(1) && is_number(2)) {
      finish.clamp = {true, static_cast<float>(plan.graph[node.operands[1]].value),
                      static_cast<float>(plan.graph[node.operands[2]].value)};
    } else {
      return;
    }
    step.absorbed = true;
  }
}

}  // namespace

void write_through(const Schedule& plan, Stage& stage) {
  if (!stage.contraction) return;
  const std::vector<int> chain = chain_to_store(stage);
  if (stage.method().through == Through::never || chain.empty() ||
      std::ranges::count(stage.steps, Action::window, &Step::action) > 0)
    return;
  Step& result = stage.steps[chain.back()];
  const plan::Placement& place = plan.placements[result.node];
  if (!plan.lies_in_cells(result.node, stage.lane_axis)) return;
  result.in_memory = true;
  stage.contraction->through = place.strides;
  absorb(plan, chain, stage);
}

}  // namespace tailfuse::cpu
