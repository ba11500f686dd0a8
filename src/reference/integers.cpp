// The nodes whose results are integers or bools.
#include <cmath>
#include <numeric>

#include "reference/reference.h"

namespace tailfuse::reference {

Index Evaluator::whole(Id id, Index position) {
  const Node& node = graph_[id];
  const auto value = [&] {
    return narrowed(compute_whole(id, index_of(position, node.shape)), node.dtype);
  };
  if (node.kind() == Kind::source) return value();
  Remembered& entry = entry_for(id, position);
  if (entry.position != position) entry = {position, 0, value()};
  return entry.whole;
}

Index Evaluator::read_whole(Id id, const Shape& index) {
  const Node& node = graph_[id];
  return node.op == Op::constant ? static_cast<Index>(node.value)
                                 : whole(id, position_of(index, node.shape));
}

Long Evaluator::compute_whole(Id id, const Shape& index) {
  const Node& node = graph_[id];
  const Attributes& at = node.attributes;
  if (node.kind() == Kind::source) {
    const TypedInput& input = inputs_.at(id);
    const Index offset =
        std::inner_product(index.begin(), index.end(), input.strides.begin(), Index{0});
    return with_storage(node.dtype, [&]<class T>(T) {
      return static_cast<Index>(static_cast<const T*>(input.data)[offset]);
    });
  }
  if (node.kind() == Kind::map) return map_whole(node, index);
  if (const auto from = picked(node, index))
    return from->node < 0 ? 0 : read_whole(from->node, from->index);
  if (node.op == Op::arange) return at.start[0] + Long{index[0]} * at.stride[0];
  if (node.op == Op::full) return static_cast<Index>(at.fill);
  if (node.op == Op::cast) return cast_whole(node, index);
  if (node.op == Op::argmax || node.op == Op::argmin) return arg(node, index);
  Long total = 0;
  if (node.op == Op::index_put) {
    for (const Element& term : put_at(id, index)) total += read_whole(term.node, term.index);
    return total;
  }
  const Op op = node.op == Op::max                            ? Op::maximum
                : node.op == Op::min                          ? Op::minimum
                : node.op == Op::sum || node.op == Op::cumsum ? Op::add
                                                              : Op::mul;
  const auto [first, extents] = combined_box(node, index);
  for (Index position = 0; position < element_count(extents); ++position) {
    Shape own = index_of(position, extents);
    std::ranges::transform(own, first, own.begin(), std::plus{});
    const Index term = read_whole(node.operands[0], own);
    total = position == 0 ? term : narrowed(pointwise_whole(op, total, term), node.dtype);
  }
  return total;
}

Long Evaluator::map_whole(const Node& node, const Shape& index) {
  const auto holds_floats = [&](Id id) {
    return graph_[id].is_float() && graph_[id].op != Op::constant;
  };
  if (std::ranges::any_of(node.operands, holds_floats)) return static_cast<Index>(map(node, index));
  std::array<Long, 3> x{};
  for (int i = 0; i < length(node.operands); ++i)
    x[i] = read_whole(node.operands[i], within(node.operands[i], index));
  if (node.op == Op::bitwise_not && node.dtype == Dtype::boolean) return 1 - x[0];
  return pointwise_whole(node.op, x[0], x[1], x[2]);
}

Long Evaluator::cast_whole(const Node& node, const Shape& index) {
  const Id x = node.operands[0];
  if (!graph_[x].is_float()) return read_whole(x, index);
  const double value = read(x, index);
  if (node.dtype == Dtype::boolean) return value != 0 ? 1 : 0;
  const double limit = node.dtype == Dtype::int32 ? 0x1p31 : 0x1p63;
  return static_cast<Index>(std::abs(value) < limit ? value : -limit);
}

Index Evaluator::arg(const Node& node, const Shape& index) {
  const Id x = node.operands[0];
  const Index axis = node.attributes.axes[0];
  const Op better = node.op == Op::argmax ? Op::greater : Op::less;
  Shape best = combined_box(node, index).first;
  for (Shape next = best; ++next[axis] < graph_[x].shape[axis];) {
    if (!graph_[x].is_float()) {
      if (pointwise_whole(better, read_whole(x, next), read_whole(x, best)) != 0) best = next;
    } else if (const double own = read(x, next), other = read(x, best); !std::isnan(other)) {
      if (std::isnan(own) || pointwise(better, own, other) != 0) best = next;
    }
  }
  return best[axis];
}

std::pair<Shape, Shape> Evaluator::combined_box(const Node& node, const Shape& index) const {
  const bool scans = node.op == Op::cumsum || node.op == Op::cumprod;
  Shape extents = graph_[node.operands[0]].shape;
  Shape first(extents.size());
  for (int axis = 0, own = 0; axis < length(extents); ++axis) {
    if (contains(node.attributes.axes, axis)) {
      if (scans) extents[axis] = index[axis] + 1;
      own += node.attributes.keepdim || scans ? 1 : 0;
    } else {
      first[axis] = index[own++];
      extents[axis] = 1;
    }
  }
  return {first, extents};
}

}  // namespace tailfuse::reference
