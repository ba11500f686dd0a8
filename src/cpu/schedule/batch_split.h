// Cuts a batch into parts that threads take through the whole graph, each on its own. A part's
// values stay in its thread's caches, no thread waits for another, and memory is needed only for
// the parts under way.
#pragma once

#include <optional>

#include "cpu/schedule/policy.h"
#include "ir/graph.h"

namespace tailfuse::cpu {

// Axis 0 of each of its outputs, and of each source that is cut, is shorter than in the whole
// graph.
struct BatchPart {
  Shape sizes{};  // Of the dimensions.
  // Each node that is cut, with the axis and its extent. It is empty if the part is the whole graph
  // at a smaller size of a dimension.
  Shape cuts{};

  bool operator==(const BatchPart&) const = default;
};

struct BatchSplit {
  BatchPart part;
  Index parts = 0;
  // The last samples, if the cores cannot share them evenly. All threads run them together. So
  // where the batch is a dimension, its sizes share plans.
  std::optional<BatchPart> rest{};
};

// Nothing if the graph mixes samples, or if `use` asks for a gain and none is expected.
std::optional<BatchSplit> split_batch(const ir::Graph& graph, int cores, Use use);

ir::Graph with_cuts(const ir::Graph& whole, const Shape& cuts);

}  // namespace tailfuse::cpu
