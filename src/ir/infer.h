#pragma once

#include "ir/graph.h"

namespace tailfuse::ir {

// Checks `node` against its operands, spells out its attributes and sets its shape.
void infer(const Graph& graph, Node& node);

}  // namespace tailfuse::ir
