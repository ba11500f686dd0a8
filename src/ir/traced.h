// Between a graph with formulas and one of sizes.
#pragma once

#include "ir/graph.h"

namespace tailfuse::ir {

// The trace must be new. It gets the graph's dimensions.
TracedGraph traced(const Graph& graph, Trace& trace);

// With its trace's dimensions, and with what that has required so far.
Graph settled(const TracedGraph& graph);

// Whether an attribute does.
bool follows_dimensions(const TracedNode& node);
inline bool follows_dimensions(const Node& node) { return !node.formulas.empty(); }

}  // namespace tailfuse::ir
