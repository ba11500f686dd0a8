// A graph's dimensions: how a call's shapes give their sizes, and what is said of wrong ones.
#pragma once

#include <functional>

#include "ir/graph.h"

namespace tailfuse::ir {

int find_dimension(const Dimensions& dimensions, std::string_view name);  // Or -1.
int add_dimension(Dimensions& dimensions, std::string_view name, Index size);

// Fails unless each is an extent of some source.
void check_dimensions(const Graph& graph);

// `shape_of` gives that of the source at a position. Each dimension has its first place's extent.
Shape sizes_from(const Graph& graph, const std::function<const Shape&(int)>& shape_of);

// As Graph::at, but it checks the requirements too, and its errors name the inputs and the axes.
Graph checked_at(Graph graph, const Shape& sizes);

// For each axis of each node, its formula as text, or "" where it is fixed.
std::vector<std::vector<std::string>> extent_names(const Graph& graph, const std::vector<Id>& ids);

}  // namespace tailfuse::ir
