#include "rewrite/freeze.h"

#include <utility>

namespace tailfuse::rewrite {
namespace {

Id add_moved(ir::Graph& graph, ir::Node node, const std::vector<Id>& moved) {
  for (Id& operand : node.operands) operand = moved[operand];
  return graph.add_inferred(std::move(node));
}

// Marks the operands of marked nodes too, unless the node is one to stop at.
template <class Stops>
void mark_operands(const ir::Graph& graph, std::vector<bool>& marked, Stops stops) {
  for (Id id = graph.size() - 1; id >= 0; --id) {
    if (!marked[id] || stops(id)) continue;
    for (const Id operand : graph[id].operands) marked[operand] = true;
  }
}

}  // namespace

Constants split_off_constants(ir::Graph& graph) {
  const std::vector<bool> constant = made_of_params(graph);
  const auto is_result = [&](Id id) {
    return constant[id] && graph[id].is_op() && graph[id].kind() != Kind::view;
  };
  std::vector<bool> stays(graph.size());
  for (const Id output : graph.outputs()) stays[output] = true;
  mark_operands(graph, stays, is_result);
  std::vector<bool> leaves(graph.size());
  for (Id id = 0; id < graph.size(); ++id) leaves[id] = stays[id] && is_result(id);
  mark_operands(graph, leaves, [](Id) { return false; });

  ir::Graph rest;
  rest.dimensions = graph.dimensions;
  Constants constants;
  std::vector<Id> in_rest(graph.size());
  std::vector<Id> in_constants(graph.size());
  for (const Id id : graph.sources()) {
    if (leaves[id]) constants.sources.push_back(rest.size());
    in_rest[id] = rest.add(graph[id]);
  }
  for (Id id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    if (leaves[id]) in_constants[id] = add_moved(constants.graph, node, in_constants);
    if (!stays[id] || node.kind() == Kind::source) continue;
    if (is_result(id)) constants.graph.add_output(in_constants[id]);
    in_rest[id] =
        is_result(id)
            ? rest.add({.op = Op::param, .attributes = {.shape = node.shape, .dtype = node.dtype}})
            : add_moved(rest, node, in_rest);
  }
  for (const Id output : graph.outputs()) rest.add_output(in_rest[output]);
  graph = std::move(rest);
  return constants;
}

Constants needed_for(const Constants& all, const std::vector<int>& outputs) {
  const ir::Graph& graph = all.graph;
  std::vector<bool> needed(graph.size());
  for (const int output : outputs) needed[graph.outputs()[output]] = true;
  mark_operands(graph, needed, [](Id) { return false; });
  Constants some;
  std::vector<Id> moved(graph.size());
  for (Id id = 0; id < graph.size(); ++id) {
    if (needed[id]) moved[id] = add_moved(some.graph, graph[id], moved);
  }
  for (int i = 0; i < length(all.sources); ++i) {
    if (needed[graph.sources()[i]]) some.sources.push_back(all.sources[i]);
  }
  for (const int output : outputs) some.graph.add_output(moved[graph.outputs()[output]]);
  return some;
}

}  // namespace tailfuse::rewrite
