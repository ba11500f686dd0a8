#include "budget/paths.h"

#include <map>

#include "budget/slopes.h"

namespace tailfuse::budget {
namespace {

Index count_before(const Shape& shape, int axis) {
  return element_count(Shape(shape.begin(), shape.begin() + axis));
}

// The axis of `node` that an axis of its operand becomes, or -1.
int carried_axis(const Node& node, const Node& operand, int axis) {
  if (axis < 0 || node.kind() == Kind::routine || node.op == Op::rotate) return -1;
  const Attributes& at = node.attributes;
  switch (node.op) {
    case Op::permute:
      return static_cast<int>(std::ranges::find(at.axes, axis) - at.axes.begin());
    case Op::broadcast:
      return axis + node.rank() - operand.rank();
    case Op::reshape:
      for (int own = 0; own < node.rank(); ++own) {
        if (node.shape[own] == operand.shape[axis] &&
            count_before(node.shape, own) == count_before(operand.shape, axis))
          return own;
      }
      return -1;
    case Op::slice:
    case Op::concat:
      return axis;
    case Op::span_sum:
      return at.axes[0] == axis ? -1 : axis;
    default:
      if (node.kind() == Kind::window && axis >= node.rank() - length(at.window)) return -1;
      return node.shape[axis] == operand.shape[axis] ? axis : -1;
  }
}

// What a node would do to errors that have been mixed with other channels' already.
Exposure exposure_in_space(const ir::Graph& graph, const Node& node, const Slope& slope) {
  constexpr Index kManyPositions = 32;
  const Shape& before = graph[node.operands[0]].shape;
  const bool sums = node.op == Op::sum || node.op == Op::mean || node.op == Op::avg_pool ||
                    node.op == Op::adaptive_avg_pool;
  if (sums && length(before) > 2 && element_count(node.shape) == before[0] * before[1] &&
      element_count(before) >= kManyPositions * element_count(node.shape))
    return Exposure::averaged;
  return slope.blurs ? Exposure::blurred : Exposure::mixed;
}

// Whether each of its results sums enough channels of its first operand for a few to matter little.
bool mixes_channels(const ir::Graph& graph, const Node& node, int axis) {
  constexpr Index kMany = 8;
  const Shape& shape = graph[node.operands[0]].shape;
  if (node.kind() == Kind::contraction)
    return shape[ir::channel_axis(node)] >= kMany * node.attributes.groups;
  return (node.op == Op::sum || node.op == Op::mean) && contains(node.attributes.axes, axis) &&
         shape[axis] >= kMany;
}

class Tracer {
 public:
  Tracer(const ir::Graph& graph, const std::vector<Id>& origins)
      : graph_(graph), exposed_(graph.size()) {
    for (const Id id : origins) exposed_[id] = true;
    paths_.channels.assign(graph.size(), 1);
    paths_.axes.assign(graph.size(), -1);
    paths_.patterned.assign(graph.size(), false);
    paths_.mixed.assign(graph.size(), false);
    paths_.exposures.assign(graph.size(), Exposure::averaged);
    for (Id id = 0; id < graph.size(); ++id) expose(id);
  }

  Paths trace(std::vector<Id> outputs) && {
    // A float that an integer or a bool is made from is held to the tolerance itself.
    for (Id id = 0; id < graph_.size(); ++id) {
      if (!graph_[id].is_float())
        std::ranges::copy(graph_[id].operands, std::back_inserter(outputs));
    }
    std::vector<bool> matters(graph_.size());
    std::vector<Exposure> in_space(graph_.size(), Exposure::averaged);
    for (const Id id : outputs) {
      if (exposed_[id] && !matters[id]) paths_.outputs.push_back(id);
      matters[id] = true;
      paths_.exposures[id] = Exposure::shown;
      in_space[id] = Exposure::mixed;
    }
    for (Id id = graph_.size() - 1; id >= 0; --id) {
      for (int i = 0; matters[id] && i < length(graph_[id].operands); ++i) {
        const Id operand = graph_[id].operands[i];
        if (!exposed_[operand] || element_count(graph_[operand].shape) == 0) continue;
        const Slope slope = slope_of(graph_, id, i);
        if (slope.steepest == 0) continue;
        matters[operand] = true;
        if (paths_.patterned[id] || slope.patterned) paths_.patterned[operand] = true;
        const Link& made = paths_.links.emplace_back(link(id, i, slope));
        in_space[operand] =
            std::max(in_space[operand],
                     std::min(in_space[id], exposure_in_space(graph_, graph_[id], slope)));
        if (paths_.mixed[id] || made.mixes) paths_.mixed[operand] = true;
        const bool shows = paths_.exposures[id] == Exposure::shown && !made.mixes;
        const Exposure exposure = shows ? Exposure::shown : in_space[operand];
        paths_.exposures[operand] = std::max(paths_.exposures[operand], exposure);
      }
    }
    return std::move(paths_);
  }

 private:
  void expose(Id id) {
    const Node& node = graph_[id];
    int& axis = paths_.axes[id];
    if (!node.is_float()) return;
    if (node.kind() == Kind::contraction) axis = ir::channel_axis(node);
    for (const Id operand : node.operands) {
      if (!exposed_[operand]) continue;
      exposed_[id] = true;
      if (axis < 0) axis = carried_axis(node, graph_[operand], paths_.axes[operand]);
    }
    if (axis >= 0 && node.shape[axis] == 1) axis = -1;
    if (axis >= 0) paths_.channels[id] = node.shape[axis];
  }

  Channels channels_kept(Id id, int i) const {
    const Node& node = graph_[id];
    const Id operand = node.operands[i];
    const int axis = paths_.axes[operand];
    const Index count = paths_.channels[operand];
    if (node.kind() == Kind::contraction)
      return {i == 0 && ir::has_weights(node) && axis == ir::channel_axis(node) ? count : 0};
    if (axis < 0 || paths_.axes[id] < 0 ||
        carried_axis(node, graph_[operand], axis) != paths_.axes[id])
      return {};
    const Attributes& at = node.attributes;
    if (node.op == Op::slice) return {node.shape[axis], 0, at.start[axis], at.stride[axis]};
    Channels channels{count};
    for (int j = 0; j < i && node.op == Op::concat && at.axes[0] == axis; ++j)
      channels.in_user += graph_[node.operands[j]].shape[axis];
    return channels;
  }

  Link link(Id id, int i, const Slope& slope) {
    const Node& node = graph_[id];
    const bool contracts = node.kind() == Kind::contraction;
    Link made{.user = id,
              .operand = node.operands[i],
              .steepest = slope.steepest,
              .typical = slope.typical,
              .channels = channels_kept(id, i),
              .shut = slope.shut,
              .weighted = ir::has_weights(node) && i == 0,
              .mixes = i == 0 && mixes_channels(graph_, node, paths_.axes[node.operands[0]])};
    for (const Slope::Term& term : slope.terms) {
      const int axis = paths_.axes[id];
      const bool varies = !contracts && axis >= 0 && graph_[term.node].shape[axis] > 1;
      const Gauge gauge{term.node, varies ? axis : -1};
      const auto [entry, is_new] =
          numbers_.try_emplace({gauge.node, gauge.axis}, length(paths_.gauges));
      if (is_new) paths_.gauges.push_back(gauge);
      made.factors.push_back({entry->second, term.power, term.leaks});
    }
    return made;
  }

  const ir::Graph& graph_;
  std::vector<bool> exposed_;
  std::map<std::pair<Id, int>, int> numbers_;  // Of the gauges.
  Paths paths_;
};

}  // namespace

Paths find_paths(const ir::Graph& graph, const std::vector<Id>& origins,
                 const std::vector<Id>& outputs) {
  return Tracer(graph, origins).trace(outputs);
}

}  // namespace tailfuse::budget
