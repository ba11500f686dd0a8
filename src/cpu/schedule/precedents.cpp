#include "cpu/schedule/precedents.h"

namespace tailfuse::cpu {

void Precedents::add(std::span<const Index> numbers) {
  key_.push_back(length(numbers));
  key_.insert(key_.end(), numbers.begin(), numbers.end());
}

void Precedents::describe(const Schedule& plan, Id id) {
  const Node& node = plan.graph[id];
  const plan::Placement& place = plan.placements[id];
  const Attributes& at = node.attributes;
  add(std::array<Index, 10>{node.must_round ? 1 : 0, static_cast<Index>(node.op),
                            static_cast<Index>(node.dtype), static_cast<Index>(node.precision),
                            at.groups, place.spare_channels, length(place.channel_offsets),
                            place.buffer >= 0 && place.buffer < plan.first_workspace ? 1 : 0,
                            id >= plan.last_contraction ? 1 : 0,
                            static_cast<Index>(node.open_axes.to_ulong())});
  add(node.shape);
  add(place.strides);
  if (node.kind() == Kind::reduce) add(at.axes);
  if (node.kind() != Kind::contraction && node.kind() != Kind::window) return;
  for (const Shape* list : {&at.window, &at.stride, &at.padding, &at.after, &at.dilation, &at.axes})
    add(*list);
}

void Precedents::describe(const Schedule& plan, const Stage& stage) {
  key_.assign({stage.lane_axis, stage.layer().frozen ? 1 : 0, stage.layer().is_gated ? 1 : 0,
               plan.summed[stage.steps[0].node] ? 1 : 0, length(stage.steps),
               length(stage.intake.nodes)});
  for (const Step& step : stage.steps) {
    describe(plan, step.node);
    add(std::array<Index, 4>{static_cast<Index>(step.action), step.slot, length(step.operands),
                             (step.stored ? 1 : 0) + (step.open ? 2 : 0) + (step.kept ? 4 : 0)});
    key_.insert(key_.end(), step.operands.begin(), step.operands.end());
  }
  for (const Id id : stage.intake.nodes) describe(plan, id);
  describe(plan, stage.intake.source);
  describe(plan, plan.graph[stage.steps[0].node].operands[1]);
}

void Precedents::choose(const Schedule& plan, Stage& stage) {
  const Machine all_cores = plan.machine.with_all_cores();
  if (!stage.contraction) return choose_method(plan, all_cores, plan.policy, stage);
  describe(plan, stage);
  if (const auto found = known_.find(key_); found != known_.end())
    return follow(plan, found->second, stage);
  choose_method(plan, all_cores, plan.policy, stage);
  known_.emplace(key_, choice_of(stage));
}

}  // namespace tailfuse::cpu
