// A stage's primitives, spelled in the ops that the reference knows.
#pragma once

#include "ir/graph.h"

namespace tailfuse::cuda {

class Restatement {
 public:
  // The graph's first source is a float scalar, the slack. Each computed float that meets a step,
  // such as a floor, a comparison or a rounding to 16 bits, first moves by that times 1 + its size.
  Restatement() : slack_(source({})) {}

  Id source(const Shape& shape, Dtype dtype = Dtype::float32);
  Id number(double value);
  Id restate(const Node& node, std::vector<Id> operands);

  const ir::Graph& graph() const { return graph_; }
  bool has_steps() const { return has_steps_; }

 private:
  Id add(Op op, std::vector<Id> operands, Attributes attributes = {});
  void slacken(std::vector<Id>& operands);
  Id interpolation(const Node& node, Id x);
  Id grouped_reduction(const Node& node, Op op, const std::vector<Id>& operands);

  ir::Graph graph_;
  Id slack_;
  bool has_steps_ = false;
};

}  // namespace tailfuse::cuda
