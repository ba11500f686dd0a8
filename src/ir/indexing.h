// The index arithmetic of the ops that read or write by computed indices.
#pragma once

#include "base/axes.h"
#include "ir/graph.h"

namespace tailfuse::ir {

// The elements that are moved: the result's, or those that index_put writes.
class Indexing {
 public:
  Indexing(const Graph& graph, const Node& node);

  const Shape& shape() const { return shape_; }
  bool counts_from_end() const { return node_.op == Op::index || node_.op == Op::index_put; }
  // The axis of the indexed tensor that operand i picks along.
  Index axis_of(int i) const { return node_.attributes.axes[0] + i - first_indices(node_.op); }

  // Each gives one stride for each axis of shape(), from those that the tensor has.
  Axes in_indexed(const Shape& strides) const;  // They are 0 where the indices decide.
  Axes in_indices(int i, const Shape& strides) const;

 private:
  const Graph& graph_;
  const Node& node_;
  Shape shape_;
  int after_ = 0;  // So many last axes come from the indexed tensor.
};

}  // namespace tailfuse::ir
