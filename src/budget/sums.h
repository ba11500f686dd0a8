// Where an error that all positions share would add up.
#pragma once

#include "ir/graph.h"

namespace tailfuse::budget {

// For each contraction of a graph of primitives, whether a long sum over its positions follows,
// with no norm in between. That of a softmax does not count, as it is divided out again.
std::vector<bool> summed_over_positions(const ir::Graph& graph);

}  // namespace tailfuse::budget
