// The part of a graph that `freeze` lets a program compute once.
#pragma once

#include "ir/graph.h"

namespace tailfuse::rewrite {

// Whether the node depends on no input. `known` has the answers for its operands.
bool is_made_of_params(const Node& node, const std::vector<bool>& known);
std::vector<bool> made_of_params(const ir::Graph& graph);

struct Constants {
  ir::Graph graph{};
  std::vector<int> sources{};  // For each of its own, the position among those of the whole graph.
};

// Moves the ops that depend on no input to a graph of their own. Its outputs become params of
// `graph`, after all its other sources.
Constants split_off_constants(ir::Graph& graph);

}  // namespace tailfuse::rewrite
