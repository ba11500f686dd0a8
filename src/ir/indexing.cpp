#include "ir/indexing.h"

namespace tailfuse::ir {

Indexing::Indexing(const Graph& graph, const Node& node)
    : graph_(graph), node_(node), shape_(node.shape) {
  after_ = graph[node.operands[0]].rank() - static_cast<int>(axis_of(length(node.operands)));
  if (node.op != Op::index_put) return;
  Node read{
      .op = Op::index, .operands = node.operands, .attributes = {.axes = node.attributes.axes}};
  read.operands.erase(read.operands.begin() + 1);
  infer(graph, read);
  shape_ = std::move(read.shape);
}

Axes Indexing::in_indexed(const Shape& strides) const {
  Axes result(shape_.size(), 0);
  std::copy_n(strides.begin(), node_.attributes.axes[0], result.begin());
  std::copy(strides.end() - after_, strides.end(), result.end() - after_);
  return result;
}

Axes Indexing::in_indices(int i, const Shape& strides) const {
  const Shape& own = graph_[node_.operands[i]].shape;
  Axes result(shape_.size(), 0);
  Index* const first = result.end() - (node_.op == Op::gather ? 0 : after_) - length(own);
  for (int axis = 0; axis < length(own); ++axis) first[axis] = own[axis] > 1 ? strides[axis] : 0;
  return result;
}

}  // namespace tailfuse::ir
