// The part of a graph that `freeze` lets a program compute once.
#pragma once

#include "ir/traced.h"

namespace tailfuse::rewrite {

// Whether the node depends on no input and no dimension. `known` has the answers for its operands.
template <class Extent>
bool is_made_of_params(const ir::BasicNode<Extent>& node, const std::vector<bool>& known) {
  return node.op != Op::input && !follows_dimensions(node) &&
         std::ranges::all_of(node.operands, [&](Id operand) { return known[operand]; });
}

template <class Extent>
std::vector<bool> made_of_params(const ir::BasicGraph<Extent>& graph) {
  std::vector<bool> known;
  known.reserve(graph.size());
  for (Id id = 0; id < graph.size(); ++id) known.push_back(is_made_of_params(graph[id], known));
  return known;
}

struct Constants {
  ir::Graph graph{};
  std::vector<int> sources{};  // For each of its own, the position among those of the whole graph.
};

// Moves the ops that depend on no input to a graph of their own. Its outputs become params of
// `graph`, after all its other sources.
Constants split_off_constants(ir::Graph& graph);

// Only what these of its outputs need.
Constants needed_for(const Constants& all, const std::vector<int>& outputs);

}  // namespace tailfuse::rewrite
