#include "ir/traced.h"

namespace tailfuse::ir {
namespace {

template <class To, class From>
BasicNode<To> without_sizes(const BasicNode<From>& node) {
  return {.op = node.op,
          .operands = node.operands,
          .value = node.value,
          .name = node.name,
          .draw = node.draw,
          .offset = node.offset,
          .folding = node.folding,
          .origin = node.origin,
          .dtype = node.dtype,
          .has_float_mask = node.has_float_mask,
          .scoring = node.scoring,
          .keeps_type = node.keeps_type,
          .precision = node.precision,
          .must_round = node.must_round};
}

template <class Extent, class Other>
void copy_ends(const BasicGraph<Other>& from, BasicGraph<Extent>& to) {
  to.set_weights_file(from.weights_file());
  for (const Id output : from.outputs()) to.add_output(output);
}

}  // namespace

TracedGraph traced(const Graph& graph, Trace& trace) {
  Sizes sizes;
  for (int i = 0; i < length(graph.dimensions.names); ++i)
    sizes.push_back(trace.add_dimension(graph.dimensions.names[i], graph.dimensions.sizes[i]));
  TracedGraph result;
  result.trace = &trace;
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    TracedNode made = without_sizes<Size>(node);
    for_each_attribute<Attributes, TracedAttributes>([&](const char*, auto from, auto to) {
      auto& own = made.attributes.*to;
      if constexpr (std::is_same_v<decltype(own), Sizes&>) {
        own = constant_sizes(node.attributes.*from);
        for (const Entry& entry : node.formulas) {
          if (entry.list == from) own[entry.index] = entry.formula.evaluate<Size>(sizes);
        }
      } else {
        own = node.attributes.*from;
      }
    });
    for (const Entry& entry : node.formulas) {
      if (entry.list == nullptr) made.attributes.groups = entry.formula.evaluate<Size>(sizes);
    }
    trace.take_latest();
    result.add(std::move(made));
  }
  copy_ends(graph, result);
  return result;
}

Graph settled(const TracedGraph& graph) {
  Graph result;
  for (Id id = 0; id < graph.size(); ++id) {
    const TracedNode& node = graph[id];
    Node made = without_sizes<Index>(node);
    const auto value_of = [&](const Size& size, Shape Attributes::* list, int index) {
      if (!size.is_constant()) made.formulas.push_back({list, index, size.formula()});
      return size.example();
    };
    for_each_attribute<TracedAttributes, Attributes>([&](const char*, auto from, auto to) {
      const auto& own = node.attributes.*from;
      if constexpr (std::is_same_v<decltype(own), const Sizes&>) {
        for (int i = 0; i < length(own); ++i)
          (made.attributes.*to).push_back(value_of(own[i], to, i));
      } else if constexpr (std::is_same_v<decltype(own), const Size&>) {
        made.attributes.*to = value_of(own, nullptr, 0);
      } else {
        made.attributes.*to = own;
      }
    });
    for (const Size& extent : node.shape) {
      made.open_axes[made.shape.size()] = !extent.is_constant();
      made.shape.push_back(extent.example());
    }
    result.add_inferred(std::move(made));
  }
  copy_ends(graph, result);
  if (const Trace* const trace = graph.trace) {
    result.dimensions = {trace->names(), trace->values(), trace->requirements()};
  }
  return result;
}

bool follows_dimensions(const TracedNode& node) {
  const TracedAttributes& at = node.attributes;
  const auto varies = [](const Sizes& list) {
    return !std::ranges::all_of(list, &Size::is_constant);
  };
  return varies(at.shape) || varies(at.start) || varies(at.before) || varies(at.after) ||
         varies(at.diagonal) || varies(at.shift) || !at.groups.is_constant();
}

}  // namespace tailfuse::ir
