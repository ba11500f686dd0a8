#include "cpu/schedule/stage.h"

namespace tailfuse::cpu {

void needed_ranges(const ir::Graph& graph, const Stage& stage, int axis, Index index,
                   std::span<Range> ranges) {
  std::ranges::fill(ranges, Range{});
  for (int s = length(stage.steps) - 1; s >= 0; --s) {
    const Step& step = stage.steps[s];
    if (step.stored) ranges[s].widen(owned_range(step, axis, index));
    if (ranges[s].empty()) continue;

    Range read = ranges[s];
    if (step.action == Action::window) read = step.sliding[axis].input_range(read);
    if (step.action == Action::reduce && contains(graph[step.node].attributes.axes, axis)) {
      read = reduced_range(stage, step, axis, index);
      ranges[s] = {0, 1};
    }
    for (const int operand : step.operands) {
      const Shape& shape = graph[stage.steps[operand].node].shape;
      if (step.action == Action::rotate && axis == stage.lane_axis && operand != step.operands[0]) {
        ranges[operand] = {0, shape[axis]};
        continue;
      }
      ranges[operand].widen(shape.empty() || shape[axis] == 1 ? Range{0, 1} : read);
    }
  }
}

}  // namespace tailfuse::cpu
