// A type of 16 bits belongs to storage. The first pass here has every op compute in float32, and
// leaves such a type only to sources, to what moves their elements, and to the maps that round. The
// others come after all rewrites, and convert wherever a type is still fixed.
#include "ir/deciding.h"
#include "rewrite/rules.h"

namespace tailfuse::rewrite {
namespace {

// A map needs an axis.
template <class Graph>
Id converted(Graph& graph, Id id, Dtype dtype) {
  const Node& node = graph[id];
  if (node.dtype == dtype) return id;
  if (node.rank() > 0)
    return graph.add({.op = ir::conversion_to(dtype), .operands = {id}, .origin = node.origin});
  id = graph.add({.op = Op::reshape, .operands = {id}, .attributes = {.shape = {1}}});
  return graph.add({.op = Op::reshape, .operands = {converted(graph, id, dtype)}});
}

// Those from which a join or a write by index takes elements.
std::span<Id> merged_operands(Node& node) {
  if (node.op == Op::concat) return node.operands;
  return std::span(node.operands)
      .first(node.op == Op::index_put && !node.attributes.accumulate ? 2 : 0);
}

// Where the value is made, so that the conversion joins that stage.
Id converted_early(TracedGraph& graph, const ir::Users& users, Id id, Dtype dtype) {
  const Node& node = graph[id];
  const bool passes_on = node.op == Op::reshape || node.op == Op::permute ||
                         (node.op == Op::concat && users[id].empty());
  if (node.dtype == dtype || !passes_on || graph[graph.view_root(id)].kind() == Kind::source)
    return converted(graph, id, dtype);
  Node moved{.op = node.op,
             .operands = node.operands,
             .attributes = node.attributes,
             .origin = node.origin};
  for (Id& operand : moved.operands) operand = converted_early(graph, users, operand, dtype);
  return graph.add(std::move(moved));
}

}  // namespace

TracedGraph widened(const TracedGraph& graph, Dtype least_precision) {
  const std::vector<bool> rounded = ir::rounded_nodes(graph);
  TracedGraph result;
  result.trace = graph.trace;
  std::vector<Id> moved;
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (!node.is_op()) {
      moved.push_back(result.add_inferred(node));
      continue;
    }
    Node wide = node;
    wide.keeps_type = false;
    if (has_16_bits(node.attributes.dtype)) wide.attributes.dtype = Dtype::float32;
    if (node.op == Op::full) wide.attributes.fill = rounded_to(node.dtype, node.attributes.fill);
    if (node.kind() == Kind::contraction || node.op == Op::attention)
      wide.precision = has_16_bits(node.dtype) ? node.dtype : least_precision;
    const Dtype compared = ir::compared_type(graph, node);
    for (Id& operand : wide.operands) {
      const Node& own = graph[operand];
      operand = own.op == Op::constant && has_16_bits(compared)
                    ? result.add({.op = Op::constant, .value = rounded_to(compared, own.value)})
                    : moved[operand];
    }
    // What joins a cache of keys is rounded, so that the cache need not be widened.
    const auto is_stored = [&](Id operand) { return has_16_bits(result[operand].dtype); };
    if (has_16_bits(node.dtype) && std::ranges::any_of(merged_operands(wide), is_stored)) {
      for (Id& operand : merged_operands(wide)) operand = converted(result, operand, node.dtype);
    }
    const bool casts_float =
        node.op == Op::cast && node.is_float() && graph[node.operands[0]].is_float();
    const Id made = casts_float ? wide.operands[0] : result.add(std::move(wide));
    moved.push_back(rounded[id] && node.op != Op::full ? converted(result, made, node.dtype)
                                                       : made);
  }
  for (const Id output : graph.outputs()) result.add_output(moved[output]);
  return result;
}

void convert_outputs(TracedGraph& graph, const std::vector<Dtype>& types) {
  const ir::Users users = graph.users();
  for (int i = 0; i < length(types); ++i)
    graph.replace_output(i, converted_early(graph, users, graph.outputs()[i], types[i]));
}

// Tiles convert as they load, and so do gradients and attention's products. Other routines, and
// joins, take their operands as they lie.
std::optional<Id> widen_for_routines(Editor& editor, const Node& node) {
  if (!node.is_op()) return std::nullopt;
  // A rewrite may have changed an operand's type, and so that of what only moves its elements.
  const Id id = editor.add(node);
  Node wide = editor[id];
  if (has_16_bits(wide.dtype) || ir::is_gradient(wide.op) ||
      (wide.is_float() && wide.kind() != Kind::routine && wide.kind() != Kind::join))
    return id;
  for (Id& operand : std::span(wide.operands).subspan(wide.op == Op::attend ? 3 : 0)) {
    if (has_16_bits(editor[operand].dtype)) operand = converted(editor, operand, Dtype::float32);
  }
  return editor.add(std::move(wide));
}

}  // namespace tailfuse::rewrite
