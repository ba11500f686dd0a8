#include <array>
#include <charconv>
#include <cmath>

#include "ir/attributes.h"
#include "ir/text_form.h"

namespace tailfuse::ir {
namespace {

// The shortest text that reads back as the same number, in any locale.
std::string show(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}
std::string show(bool value) { return value ? "true" : "false"; }
std::string show(Index value) { return concat(value); }
std::string show(const Shape& list) { return concat(list); }
std::string show(Dtype dtype) { return about(dtype).in_text; }
std::string show(const std::vector<double>& list) {
  std::vector<std::string> entries;
  entries.reserve(list.size());
  for (const double entry : list) entries.push_back(show(entry));
  return concat("[", join(entries), "]");
}

bool is_same(const auto& a, const auto& b) { return a == b; }
bool is_same(double a, double b) { return a == b && std::signbit(a) == std::signbit(b); }

// The attributes without what inference would fill in again.
Attributes without_defaults(const Node& node) {
  Attributes at = node.attributes;
  const auto drop_if_all = [](Shape& list, Index entry) {
    if (std::ranges::count(list, entry) == length(list)) list.clear();
  };
  if (node.kind() != Kind::window) drop_if_all(at.stride, 1);
  if (at.stride == at.window) at.stride.clear();
  drop_if_all(at.padding, 0);
  drop_if_all(at.output_padding, 0);
  if (node.kind() != Kind::gather) drop_if_all(at.after, 0);
  drop_if_all(at.dilation, 1);
  drop_if_all(at.diagonal, 0);
  if (node.op == Op::embedding) at.axes.clear();
  return at;
}

// A list, or `groups` if that is null, with the formulas that it has.
std::optional<std::string> with_formulas(const Graph& graph, const Node& node,
                                         Shape Attributes::* list) {
  if (graph.dimensions.empty() || std::ranges::count(node.formulas, list, &Entry::list) == 0)
    return std::nullopt;
  std::vector<std::string> entries(1);
  if (list != nullptr) {
    entries.clear();
    for (const Index value : node.attributes.*list) entries.push_back(show(value));
  }
  for (const Entry& entry : node.formulas) {
    if (entry.list == list) entries[entry.index] = entry.formula.text(graph.dimensions.names);
  }
  return list != nullptr ? concat("[", join(entries), "]") : entries[0];
}

}  // namespace

int least_version(const Graph& graph) {
  if (uses_16_bits(graph)) return 4;
  for (Id id = 0; id < graph.size(); ++id) {
    if (!graph[id].is_float() || info(graph[id].op).has(kFormat3)) return 3;
  }
  return graph.dimensions.empty() ? 1 : 2;
}

std::string print_definition(const Graph& graph, Id id) {
  const Node& node = graph[id];
  const std::string_view op = info(node.op).name;
  if (node.kind() == Kind::source) {
    const Draw& draw = node.draw;
    return concat(op, " ", show(node.dtype),
                  with_formulas(graph, node, &Attributes::shape).value_or(show(node.shape)),
                  draw.distribution.empty() ? ""
                                            : concat(" ~ ", draw.distribution, "(", show(draw.a),
                                                     ", ", show(draw.b), ")"),
                  node.offset < 0 ? "" : concat(" @ ", node.offset));
  }
  std::vector<std::string> arguments;
  arguments.reserve(node.operands.size());
  for (const Id operand : node.operands) {
    arguments.push_back(graph[operand].op == Op::constant ? show(graph[operand].value)
                                                          : graph.name(operand));
  }
  const Attributes at = without_defaults(node);
  for_each_attribute<Attributes>([&](const char* name, auto field) {
    std::optional<std::string> text;
    if constexpr (std::is_same_v<decltype(field), Shape Attributes::*>) {
      text = with_formulas(graph, node, field);
    } else if constexpr (std::is_same_v<decltype(field), Index Attributes::*>) {
      text = with_formulas(graph, node, nullptr);
    }
    if (text || !is_same(at.*field, Attributes{}.*field))
      arguments.push_back(concat(name, "=", text.value_or(show(at.*field))));
  });
  return concat(op, "(", join(arguments), ")");
}

std::string print(const Graph& graph) {
  const auto& [names, sizes, requirements] = graph.dimensions;
  std::string text = concat("tfg ", least_version(graph), "\n");
  if (!graph.weights_file().empty()) text += concat("weights \"", graph.weights_file(), "\"\n");
  for (int i = 0; i < length(names); ++i) text += concat("dim ", names[i], " = ", sizes[i], "\n");
  for (const Requirement& each : requirements) text += concat("require ", each.text(names), "\n");
  for (Id id = 0; id < graph.size(); ++id) {
    if (graph[id].op == Op::constant) continue;
    text += concat(graph.name(id), " = ", print_definition(graph, id), "\n");
  }
  std::vector<std::string> outputs;
  for (const Id output : graph.outputs()) outputs.push_back(graph.name(output));
  return outputs.empty() ? text : concat(text, "return ", join(outputs), "\n");
}

}  // namespace tailfuse::ir
