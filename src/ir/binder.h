// Shows a graph at one set of sizes after another. It changes a spare copy in place, so that a new
// shape need not copy and free the nodes.
#pragma once

#include <atomic>
#include <functional>

#include "base/axes.h"
#include "ir/graph.h"

namespace tailfuse::ir {

// All that a call's tensors need to know of a graph at some sizes.
struct Ends {
  Ends() = default;
  explicit Ends(const Graph& graph);

  std::vector<Shape> output_shapes() const { return {outputs.begin(), outputs.end()}; }

  Shape sizes;
  std::vector<Axes> sources;
  std::vector<Axes> outputs;
};

// Any number of threads may use it.
class Binder {
 public:
  explicit Binder(Graph graph) : graph_(std::move(graph)) {}
  ~Binder() { delete spare_.load(); }
  Binder(const Binder&) = delete;
  Binder& operator=(const Binder&) = delete;

  const Graph& graph() const { return graph_; }  // At its example sizes.
  // It fails as checked_at does.
  void show(const Shape& sizes, const std::function<void(const Graph&)>& look) const;

 private:
  Graph graph_;
  mutable std::atomic<Graph*> spare_ = nullptr;
};

}  // namespace tailfuse::ir
