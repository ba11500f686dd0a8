#include "ir/binder.h"

#include "ir/dimensions.h"

namespace tailfuse::ir {

Ends::Ends(const Graph& graph) : sizes(graph.dimensions.sizes) {
  sources.reserve(graph.sources().size());
  for (const Id id : graph.sources()) sources.emplace_back(graph[id].shape);
  for (const Id id : graph.outputs()) outputs.emplace_back(graph[id].shape);
}

void Binder::show(const Shape& sizes, const std::function<void(const Graph&)>& look) const {
  if (sizes == graph_.dimensions.sizes) return look(graph_);
  std::unique_ptr<Graph> own(spare_.exchange(nullptr));
  if (!own) own = std::make_unique<Graph>(graph_);
  *own = checked_at(std::move(*own), sizes);
  look(*own);
  delete spare_.exchange(own.release());
}

}  // namespace tailfuse::ir
