// When a model generates a token, only the length of its caches is new, and the layers that hold
// its weights never see that. So its graph is cut into segments, each of which follows the
// dimensions throughout or not at all. Like segments, as those of its layers are, can then share
// one plan.
#pragma once

#include "base/axes.h"
#include "cpu/schedule/policy.h"
#include "ir/graph.h"

namespace tailfuse::cpu {

// Its members are ids in the whole graph.
struct Segment {
  std::vector<Id> nodes{};     // Ascending, with the views and the numbers that it repeats.
  std::vector<Id> sources{};   // Those of the whole graph, and results of earlier segments.
  std::vector<Id> results{};   // What later segments read.
  std::vector<int> outputs{};  // Of the whole graph, by position.
  std::vector<ir::Formula> formulas{};  // Of its nodes.
  // Two of one kind differ only in their sources' shapes, in their formulas, and in what they stand
  // for.
  int kind = 0;
};

// In the order in which they run. There are none if the graph is better planned as a whole.
std::vector<Segment> cut_into_segments(const ir::Graph& graph, Use use);

// Its sources are the segment's, with these shapes. Its outputs are the segment's results, and then
// its outputs. `whole` may be at any sizes.
ir::Graph graph_of(const Segment& segment, const ir::Graph& whole, std::span<const Axes> sources,
                   const Shape& sizes);

}  // namespace tailfuse::cpu
