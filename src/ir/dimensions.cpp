#include "ir/dimensions.h"

#include "ir/limits.h"
#include "ir/text_form.h"
#include "ir/traced.h"

namespace tailfuse::ir {
namespace {

struct Place {
  int source = -1;  // Its position among the sources.
  int axis = 0;
};

std::vector<Place> first_places(const Graph& graph) {
  std::vector<Place> places(graph.dimensions.names.size());
  for (int i = 0; i < length(graph.sources()); ++i) {
    for (const Entry& entry : graph[graph.sources()[i]].formulas) {
      const int dimension = entry.formula.as_dimension();
      if (dimension >= 0 && places[dimension].source < 0) places[dimension] = {i, entry.index};
    }
  }
  return places;
}

// With no formula it names them all.
std::string whose_fault(const Graph& graph, const Shape& sizes, const Formula& formula) {
  std::vector<bool> used(sizes.size(), formula.is_constant());
  formula.mark_dimensions(used);
  const std::vector<Place> places = first_places(graph);
  std::vector<std::string> parts;
  for (int i = 0; i < length(sizes); ++i) {
    const auto [source, axis] = places[i];
    if (!used[i] || source < 0) continue;
    parts.push_back(concat("input ", graph.name(graph.sources()[source]), " has ", sizes[i],
                           " on axis ", axis, " (", graph.dimensions.names[i], ")"));
  }
  return join(parts, " and ");
}

Formula failed_comparison(Graph graph, const Shape& sizes) {
  graph.dimensions.sizes = sizes;
  Trace trace;
  try {
    traced(graph, trace);
  } catch (const Error&) {
    return trace.take_latest();
  }
  return {};
}

}  // namespace

int find_dimension(const Dimensions& dimensions, std::string_view name) {
  const auto found = std::ranges::find(dimensions.names, name);
  return found == dimensions.names.end() ? -1 : static_cast<int>(found - dimensions.names.begin());
}

int add_dimension(Dimensions& dimensions, std::string_view name, Index size) {
  require(name.size() <= kMaxNameBytes && is_valid_name(name), quote(name), " is not a valid name");
  require(find_dimension(dimensions, name) < 0, "dimension ", name, " is defined twice");
  require(length(dimensions.names) < kMaxListEntries, "the graph exceeds the limit of ",
          kMaxListEntries, " dimensions");
  require(size >= 1 && size <= kMaxElements, "the example of dimension ", name,
          " must be between 1 and 2^48, not ", size);
  dimensions.sizes.push_back(size);
  dimensions.names.emplace_back(name);
  return length(dimensions.names) - 1;
}

void check_dimensions(const Graph& graph) {
  const std::vector<Place> places = first_places(graph);
  for (int i = 0; i < length(places); ++i) {
    require(places[i].source >= 0, "no input has dimension ", graph.dimensions.names[i],
            " as an extent, so no call could give its size");
  }
}

Shape sizes_from(const Graph& graph, const std::function<const Shape&(int)>& shape_of) {
  Shape sizes;
  for (const auto [source, axis] : first_places(graph)) {
    if (source < 0) check_dimensions(graph);
    const Node& node = graph[graph.sources()[source]];
    const Shape& shape = shape_of(source);
    require(shape.size() == node.shape.size(), "input ", node.name, " has shape ", shape,
            " but the graph expects ", node.rank(), node.rank() == 1 ? " axis" : " axes");
    require(shape[axis] >= 0, "input ", node.name, " has ", shape[axis], " on axis ", axis);
    sizes.push_back(shape[axis]);
  }
  return sizes;
}

Graph checked_at(Graph graph, const Shape& sizes) {
  const Requirement* unmet = nullptr;
  try {
    unmet = graph.dimensions.unmet_by(sizes);
    if (unmet == nullptr) {
      graph.resize(sizes);
      return graph;
    }
  } catch (const Error& error) {
    fail(whose_fault(graph, sizes, failed_comparison(graph, sizes)),
         ", which the graph cannot take: ", error.what());
  }
  fail(whose_fault(graph, sizes, unmet->formula()), ", but the graph requires ",
       unmet->text(graph.dimensions.names));
}

std::vector<std::vector<std::string>> extent_names(const Graph& graph, const std::vector<Id>& ids) {
  std::vector<std::vector<std::string>> names;
  names.reserve(ids.size());
  for (const Id id : ids) names.emplace_back(graph[id].shape.size());
  if (graph.dimensions.empty()) return names;
  Trace trace;
  const TracedGraph sized = traced(graph, trace);
  for (int i = 0; i < length(ids); ++i) {
    for (int axis = 0; axis < length(names[i]); ++axis) {
      const Size& extent = sized[ids[i]].shape[axis];
      if (!extent.is_constant()) names[i][axis] = extent.formula().text(trace.names());
    }
  }
  return names;
}

}  // namespace tailfuse::ir
