// The judge: each op's definition, one element at a time, in float64. It works on demand, so a
// sample of a huge output costs only what that sample depends on.
#pragma once

#include <unordered_map>
#include <vector>

#include "ir/graph.h"

namespace tailfuse::reference {

double pointwise(Op op, double x, double a = 0, double b = 0);

class Evaluator {
 public:
  // The graph is one that users could write. `inputs` have its shapes and explicit strides.
  // With `rounds`, each op's result and each norm's mean become float32, as they do in PyTorch.
  Evaluator(const ir::Graph& graph, std::vector<Input> inputs, bool rounds = false);

  // One element of a node, by its row-major position.
  double at(Id id, Index position);
  std::vector<double> all(Id id);

 private:
  struct Remembered {
    Index position = -1;
    double value = 0;
  };
  // The mean and the variance of a norm's elements, or the max and the sum of a softmax.
  struct Statistics {
    double centre = 0;
    double spread = 0;
  };

  double kept(double value) const { return rounds_ ? static_cast<float>(value) : value; }
  double compute(Id id, const Shape& index);
  double read(Id id, const Shape& index);
  double read_broadcast(Id id, const Shape& index);
  std::vector<double> gather(Id id, Shape first, const Shape& extents);
  double map(const Node& node, const Shape& index);
  double moved(const Node& node, Shape index);
  double linear(const Node& node, const Shape& index);
  double convolution(const Node& node, const Shape& index);
  double pool(const Node& node, const Shape& index);
  double span_sum(const Node& node, const Shape& index);
  double adaptive_pool(const Node& node, const Shape& index);
  double reduce(const Node& node, const Shape& index);
  double normalise(Id id, const Shape& index);

  const ir::Graph& graph_;
  bool rounds_;
  std::unordered_map<Id, Input> inputs_;
  std::vector<std::vector<Remembered>> remembered_;  // For each node, by position modulo its size.
  std::vector<std::unordered_map<Index, Statistics>> statistics_;
};

}  // namespace tailfuse::reference
