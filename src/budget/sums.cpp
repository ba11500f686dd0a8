#include "budget/sums.h"

namespace tailfuse::budget {

std::vector<bool> summed_over_positions(const ir::Graph& graph) {
  constexpr Index kLeastTerms = 32;
  std::vector<bool> summed(graph.size());
  std::vector<std::bitset<kMaxRank>> along(graph.size());
  const auto is_spread = [&](Id id) { return graph[id].op == Op::rsqrt; };
  for (Id id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    std::bitset<kMaxRank> axes = along[id];
    if (node.op == Op::sum) {
      const Node& terms = graph[node.operands[0]];
      if (terms.op != Op::exp &&
          element_count(terms.shape) >= kLeastTerms * element_count(node.shape)) {
        for (const Index axis : node.attributes.axes) axes[axis] = true;
      }
    }
    if (axes.none() || std::ranges::any_of(node.operands, is_spread)) continue;
    if (node.kind() == Kind::view || node.kind() == Kind::routine) axes.set();
    if (node.op == Op::attend) summed[id] = true;
    if (node.kind() == Kind::contraction) summed[id] = axes.reset(channel_axis(node)).any();
    for (const Id operand : node.operands) along[operand] |= axes;
  }
  return summed;
}

}  // namespace tailfuse::budget
