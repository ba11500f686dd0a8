// Cuts a batch into parts that threads take through the whole graph, each on its own. A part's
// values stay in its thread's caches, no thread waits for another, and memory is needed only for
// the parts under way.
#pragma once

#include <optional>

#include "cpu/schedule/policy.h"
#include "ir/graph.h"

namespace tailfuse::cpu {

struct BatchSplit {
  ir::Graph part;  // Axis 0 of each output, and of each source that is cut, is shorter.
  Index parts = 0;
  // Each node that is cut, with the axis and its extent. It is empty if the part is the whole graph
  // at a smaller size of a dimension.
  Shape cuts{};
};

// Nothing if the graph mixes samples, or if `use` asks for a gain and none is expected.
std::optional<BatchSplit> split_batch(const ir::Graph& graph, int cores, Use use);

}  // namespace tailfuse::cpu
