// Rows of 7 or 28 leave lanes empty, and cannot be worked on where they lie. But where no op of a
// graph tells the last two axes apart, they are one long axis. And where no convolution needs the
// channels, a group norm's groups are an axis, which frees the lanes for positions.
#include "cpu/schedule/passes.h"

namespace tailfuse::cpu {
namespace {

// Of all values of one rank.
struct Change {
  int rank = 0;
  Index groups = 0;  // With 0, it merges the last two axes. Otherwise it splits axis 1.

  Shape of(Shape shape) const {
    if (length(shape) != rank) return shape;
    if (groups == 0) {
      shape[rank - 2] *= shape.back();
      shape.pop_back();
    } else {
      const Index outer = shape[1] % groups == 0 ? groups : 1;
      shape[1] /= outer;
      shape.insert(shape.begin() + 1, outer);
    }
    return shape;
  }
};

bool change_reduction(const Shape& input, Change change, Attributes& at) {
  const int last = change.rank - 1;
  if (change.groups == 0) {
    if (at.groups > 1 && last == 2) return false;
    const bool has_both = input[last - 1] > 1 && input[last] > 1;
    if (has_both && contains(at.axes, last - 1) != contains(at.axes, last)) return false;
    const bool reduces = contains(at.axes, input[last] > 1 ? last : last - 1);
    std::erase_if(at.axes, [&](Index axis) { return axis >= last - 1; });
    if (reduces) at.axes.push_back(last - 1);
    return !at.axes.empty();
  }
  if (at.groups > 1 && at.groups != change.groups) return false;
  const bool has_channels = contains(at.axes, 1);
  for (Index& axis : at.axes) axis += axis > 0 ? 1 : 0;
  if (has_channels || at.groups > 1) at.axes.push_back(has_channels ? 1 : 2);
  std::ranges::sort(at.axes);
  at.groups = 1;
  return true;
}

// Returns false if the node cannot follow.
bool change_node(const ir::Graph& graph, Change change, Node& node) {
  Attributes& at = node.attributes;
  if (node.kind() == Kind::source || node.op == Op::reshape) {
    at.shape = change.of(node.shape);
    return true;
  }
  if (node.rank() != change.rank) return true;
  if (node.kind() == Kind::reduce)
    return change_reduction(graph[node.operands[0]].shape, change, at);
  const int last = change.rank - 1;
  if (node.kind() == Kind::map) {
    return change.groups > 0 || std::ranges::all_of(node.operands, [&](Id id) {
             const Shape& shape = graph[id].shape;
             return shape.empty() || (shape[last - 1] == 1 && shape[last] == 1) ||
                    (shape[last - 1] == node.shape[last - 1] && shape[last] == node.shape[last]);
           });
  }
  if (node.op != Op::conv || change.groups > 0 || change.rank < 4) return false;
  const std::vector<Sliding> sliding = sliding_axes(graph, node);
  for (Shape* each : {&at.stride, &at.padding, &at.dilation}) each->pop_back();
  if (!at.after.empty()) at.after.pop_back();
  at.output_padding.clear();
  return sliding[last - 1].is_identity() && sliding[last].is_identity();
}

std::optional<StridedGraph> changed(const ir::Graph& graph, const std::vector<Shape>& strides,
                                    Change change) {
  // Most networks have such a node, and are spared the copying.
  for (Id id = 0; id < graph.size(); ++id) {
    if (graph[id].op != Op::conv || graph[id].rank() != change.rank) continue;
    if (change.groups > 0 || graph[graph[id].operands[1]].shape.back() > 1) return std::nullopt;
  }
  StridedGraph result;
  std::vector<Id> ends = graph.sources();
  std::ranges::copy(graph.outputs(), std::back_inserter(ends));
  for (int i = 0; i < length(ends); ++i) {
    const Shape& shape = graph[ends[i]].shape;
    const auto own = length(shape) == change.rank
                         ? reshaped_strides(shape, strides[i], change.of(shape))
                         : strides[i];
    if (!own || element_count(shape) == 0) return std::nullopt;
    result.strides.push_back(*own);
  }
  // A group's statistic loses its copies, so only maps and reductions may read it.
  const auto is_whole = [&](Id id) { return result.graph[id].shape == change.of(graph[id].shape); };
  for (Id id = 0; id < graph.size(); ++id) {
    Node node = graph[id];
    const bool needs_whole = node.kind() != Kind::map && !node.operands.empty();
    const bool is_touched = std::ranges::any_of(
        node.operands, [&](Id operand) { return graph[operand].rank() == change.rank; });
    if ((needs_whole && !is_whole(node.operands[0])) || !change_node(graph, change, node) ||
        (is_touched && node.rank() != change.rank && node.op != Op::reshape))
      return std::nullopt;
    result.graph.add(std::move(node));
  }
  if (!std::ranges::all_of(graph.outputs(), is_whole)) return std::nullopt;
  for (const Id output : graph.outputs()) result.graph.add_output(output);
  return result;
}

}  // namespace

std::optional<StridedGraph> merge_axes(const ir::Graph& graph, const std::vector<Shape>& strides) {
  if (graph.sources().empty()) return std::nullopt;
  const std::vector<Id>& sources = graph.sources();
  const auto main = std::ranges::max_element(sources, {}, [&](Id id) {
    return std::pair(graph[id].rank(), element_count(graph[id].shape));
  });
  Index groups = 1;
  for (Id id = 0; id < graph.size(); ++id) {
    if (needs_routine(graph[id]) || graph[id].op == Op::matmul || graph[id].op == Op::rotate)
      return std::nullopt;
    if (graph[id].kind() == Kind::reduce) groups = std::max(groups, graph[id].attributes.groups);
  }
  std::optional<StridedGraph> result;
  const auto apply = [&](Change change) {
    auto next =
        result ? changed(result->graph, result->strides, change) : changed(graph, strides, change);
    if (!next) return false;
    result = std::move(next);
    return true;
  };
  int rank = graph[*main].rank();
  if (groups > 1 && rank > 2 && rank < kMaxRank && strides[main - sources.begin()].back() == 1 &&
      apply({rank, groups}))
    ++rank;
  while (rank > 1 && apply({rank})) --rank;
  return result;
}

}  // namespace tailfuse::cpu
