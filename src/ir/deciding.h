#pragma once

#include "ir/graph.h"

namespace tailfuse::ir {

// The nodes from which maps and views alone lead to a step, such as a comparison or a floor. Models
// count on exact arithmetic there, as in floor(x / 49).
template <class Extent>
std::vector<bool> deciding_nodes(const BasicGraph<Extent>& graph) {
  std::vector<bool> decides(graph.size());
  for (Id id = graph.size() - 1; id >= 0; --id) {
    const auto& node = graph[id];
    const bool passes_on = decides[id] && (node.kind() == Kind::map || node.kind() == Kind::view);
    if (!passes_on && node.is_float() && !info(node.op).has(kJumps)) continue;
    for (const Id operand : node.operands) decides[operand] = true;
  }
  return decides;
}

}  // namespace tailfuse::ir
