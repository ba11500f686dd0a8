// From the graph that a user wrote to an equal, cheaper one made of primitives.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace tailfuse::rewrite {

enum class Condition : std::uint8_t { finite, positive_and_finite };

// What a rewrite assumed about every element of one input. Each call has to check it.
struct Guard {
  int source = 0;  // Position among the graph's sources.
  Condition condition = Condition::finite;

  bool operator==(const Guard&) const = default;
};

struct Result {
  // Has the same sources, and the outputs that are not empty. Holds no composite op. Reductions
  // keep their axes, and a map's tensor operands all have its rank, which is at least 1.
  ir::Graph graph;
  std::vector<Guard> guards;
  std::vector<std::string> notes;  // One for each optional rewrite that was applied.
};

// `forced` turns rewrites on or off by name. Without `allow_guards`, the result holds for any
// input.
Result run(const ir::Graph& graph, const std::map<std::string, bool>& forced, bool allow_guards);

}  // namespace tailfuse::rewrite
