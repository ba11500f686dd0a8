#include "cpu/schedule/segments.h"

#include <set>

#include "ir/signature.h"

namespace tailfuse::cpu {
namespace {

bool is_repeated(const Node& node) { return node.kind() == Kind::view || node.op == Op::constant; }

// Whether each node's work follows a dimension. That of a view is done by its users.
std::vector<bool> moving_nodes(const ir::Graph& graph) {
  std::vector<bool> moves(graph.size());
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    moves[id] =
        node.open_axes.any() || !node.formulas.empty() ||
        std::ranges::any_of(node.operands, [&](Id operand) {
          return graph[operand].open_axes.any() || (moves[operand] && is_repeated(graph[operand]));
        });
  }
  return moves;
}

// No segment may need the error budget, which would end with it. A few rows lose nothing by that.
bool segments_pay(const ir::Graph& graph, const std::vector<bool>& moves) {
  constexpr Index kMostRows = 8;
  constexpr int kLeastLayers = 8;
  int layers = 0;
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (!ir::has_weights(node)) continue;
    if (node.op != Op::linear || moves[id] ||
        element_count(node.shape) > kMostRows * node.shape.back())
      return false;
    ++layers;
  }
  return layers >= kLeastLayers && !graph.dimensions.empty();
}

// Each node runs as early as it can. The odd levels are those that move.
std::vector<int> levels_of(const ir::Graph& graph, const std::vector<bool>& moves) {
  std::vector<int> levels(graph.size());
  for (Id id = 0; id < graph.size(); ++id) {
    int& level = levels[id];
    for (const Id operand : graph[id].operands) level = std::max(level, levels[operand]);
    if (graph[id].is_op() && (level % 2 == 1) != moves[id] &&
        (moves[id] || !is_repeated(graph[id])))
      ++level;
  }
  return levels;
}

// It says where there are formulas, but not which: each layer's cache may have its own dimension.
std::string signature_of(const Segment& segment, const ir::Graph& whole) {
  std::vector<Axes> sources;
  sources.reserve(segment.sources.size());
  for (const Id id : segment.sources) sources.emplace_back(whole[id].shape);
  const ir::Graph graph = graph_of(segment, whole, sources, whole.dimensions.sizes);
  std::string text;
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    text += signature(node);
    ir::append_bytes(text, node.operands);
    for (int i = 0; i < length(node.formulas) && node.is_op(); ++i) {
      const ir::Entry& entry = node.formulas[i];
      ir::for_each_attribute<Attributes>([&](const char* name, auto field) {
        if constexpr (std::is_same_v<decltype(field), decltype(entry.list)>)
          text += field == entry.list ? name : "";
      });
      text += concat(entry.index, ';');
    }
    if (ir::first_indices(node.op) > 0 || ir::divides(node.op))
      text += node.name;  // For its errors.
  }
  ir::append_bytes(text, graph.outputs());
  return text;
}

}  // namespace

std::vector<Segment> cut_into_segments(const ir::Graph& graph, Use use) {
  if (use == Use::never) return {};
  for (Id id = 0; id < graph.size(); ++id) {
    if (graph[id].folding.growth > 0) return {};
  }
  const std::vector<bool> moves = moving_nodes(graph);
  if (use == Use::if_it_pays && !segments_pay(graph, moves)) return {};
  const std::vector<int> levels = levels_of(graph, moves);
  struct Members {
    std::set<Id> nodes, sources, results;
    std::vector<int> outputs;
  };
  std::map<int, Members> by_level;
  const auto take = [&](const auto& self, int level, Id id) -> void {
    const Node& node = graph[id];
    if (node.kind() == Kind::source || (levels[id] != level && !is_repeated(node))) {
      by_level[level].sources.insert(id);
      if (node.is_op() && !contains(graph.outputs(), id)) by_level[levels[id]].results.insert(id);
    } else if (by_level[level].nodes.insert(id).second) {
      for (const Id operand : node.operands) self(self, level, operand);
    }
  };
  for (Id id = 0; id < graph.size(); ++id) {
    if (graph[id].is_op() && !is_repeated(graph[id])) take(take, levels[id], id);
  }
  for (int i = 0; i < length(graph.outputs()); ++i) {
    const Id id = graph.outputs()[i];
    take(take, levels[id], id);
    by_level[levels[id]].outputs.push_back(i);
  }
  std::vector<Segment> segments;
  std::map<std::string, int> kinds;
  for (const auto& [level, own] : by_level) {
    Segment& segment = segments.emplace_back(Segment{{own.nodes.begin(), own.nodes.end()},
                                                     {own.sources.begin(), own.sources.end()},
                                                     {own.results.begin(), own.results.end()},
                                                     own.outputs});
    for (const Id id : own.nodes) {
      for (const ir::Entry& entry : graph[id].formulas) segment.formulas.push_back(entry.formula);
    }
    segment.kind = kinds.try_emplace(signature_of(segment, graph), length(kinds)).first->second;
  }
  return segments;
}

ir::Graph graph_of(const Segment& segment, const ir::Graph& whole, std::span<const Axes> sources,
                   const Shape& sizes) {
  ir::Graph graph;
  std::map<Id, Id> moved;
  auto shape = sources.begin();
  for (const Id id : segment.sources) {
    const Node& node = whole[id];
    Node source =
        node.is_op() ? Node{.op = Op::input, .attributes = {.dtype = node.dtype}, .name = node.name}
                     : node;
    source.attributes.shape = Shape(*shape++);
    moved[id] = graph.add(std::move(source));
  }
  for (const Id id : segment.nodes) {
    Node node = whole[id];
    for (Id& operand : node.operands) operand = moved[operand];
    ir::apply_formulas(node, sizes);
    moved[id] = graph.add(std::move(node));
  }
  for (const Id id : segment.results) graph.add_output(moved[id]);
  for (const int output : segment.outputs) graph.add_output(moved[whole.outputs()[output]]);
  return graph;
}

}  // namespace tailfuse::cpu
