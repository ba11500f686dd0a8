#pragma once

#include "ir/graph.h"

namespace tailfuse::ir {

// The nodes from which maps, casts and views alone lead to a step, such as a comparison or a floor.
// Models count on exact arithmetic there, as in floor(x / 49).
template <class Extent>
std::vector<bool> deciding_nodes(const BasicGraph<Extent>& graph) {
  std::vector<bool> decides(graph.size());
  for (Id id = graph.size() - 1; id >= 0; --id) {
    const auto& node = graph[id];
    // That only asks for NaN, which no rounding changes.
    if (info(node.op).has(kCompares) && node.operands[0] == node.operands[1]) continue;
    const bool passes_on = decides[id] && (node.kind() == Kind::map || node.kind() == Kind::view ||
                                           node.op == Op::cast);
    if (!passes_on && node.is_float() && !info(node.op).has(kJumps)) continue;
    for (const Id operand : node.operands) decides[operand] = true;
  }
  return decides;
}

// The values of 16 bits that are rounded even if they are never stored: what a cast gives, and what
// decides. So a comparison sees what it would in PyTorch.
template <class Extent>
std::vector<bool> rounded_nodes(const BasicGraph<Extent>& graph) {
  std::vector<bool> rounded = deciding_nodes(graph);
  for (Id id = 0; id < graph.size(); ++id) {
    const auto& node = graph[id];
    rounded[id] =
        has_16_bits(node.dtype) && (rounded[id] || node.op == Op::cast || node.op == Op::full);
  }
  return rounded;
}

// That of a comparison's tensors, to which a number among its operands is rounded.
template <class Extent>
Dtype compared_type(const BasicGraph<Extent>& graph, const BasicNode<Extent>& node) {
  if (!node.keeps_type || !info(node.op).has(kCompares)) return Dtype::float32;
  const auto& first = graph[node.operands[0]];
  return first.op != Op::constant ? first.dtype : graph[node.operands[1]].dtype;
}

}  // namespace tailfuse::ir
