#include "cuda/restatement.h"

#include <cfloat>

namespace tailfuse::cuda {

Id Restatement::add(Op op, std::vector<Id> operands, Attributes attributes) {
  return graph_.add(
      {.op = op, .operands = std::move(operands), .attributes = std::move(attributes)});
}

Id Restatement::source(const Shape& shape, Dtype dtype) {
  return add(Op::input, {}, {.shape = shape, .dtype = dtype});
}

Id Restatement::number(double value) { return graph_.add({.op = Op::constant, .value = value}); }

Id Restatement::restate(const Node& node, std::vector<Id> operands) {
  Op op = node.op;
  if (!node.is_float() || ir::info(op).has(ir::kJumps) || ir::rounds_to_16_bits(op))
    slacken(operands);
  if (node.has_float_mask && op != Op::where) return add(Op::cast, {add(op, operands)});
  if (node.has_float_mask) operands[0] = add(Op::cast, {operands[0]}, {.dtype = Dtype::boolean});
  if (op == Op::interpolate) return interpolation(node, operands[0]);
  if (op == Op::min_pool)
    return add(Op::neg, {add(Op::max_pool, {add(Op::neg, operands)}, node.attributes)});
  if (op == Op::centred_variance) {
    const Id distance = add(Op::sub, operands);
    operands = {add(Op::mul, {distance, distance})};
    op = Op::mean;
  } else if (op == Op::centred_sum_exp) {
    // The centre is taken as 0 where it is infinite, and x - clamp(x) is 0 only where it is not.
    const Id bounded = add(Op::clamp, {operands[1], number(-FLT_MAX), number(FLT_MAX)});
    const Id excess = add(Op::abs, {add(Op::sub, {operands[1], bounded})});
    const Id is_finite = add(Op::sub, {number(1), add(Op::minimum, {excess, number(1)})});
    operands = {add(Op::exp, {add(Op::sub, {operands[0], add(Op::mul, {bounded, is_finite})})})};
    op = Op::sum;
  }
  if (node.kind() == Kind::reduce && node.attributes.groups > 1)
    return grouped_reduction(node, op, operands);
  return add(op, operands, node.attributes);
}

// Of two that are compared, one is enough.
void Restatement::slacken(std::vector<Id>& operands) {
  const auto found = std::ranges::find_if(
      operands, [&](Id id) { return graph_[id].is_op() && graph_[id].is_float(); });
  if (found == operands.end()) return;
  has_steps_ = true;
  const Id size = add(Op::minimum, {add(Op::abs, {*found}), number(FLT_MAX)});
  *found = add(Op::add, {*found, add(Op::mul, {add(Op::add, {size, number(1)}), slack_})});
}

// The axes after its own keep their extents, and so are copied.
Id Restatement::interpolation(const Node& node, Id x) {
  const Attributes& own = node.attributes;
  Attributes at{.shape = Shape(node.shape.begin() + own.axes[0], node.shape.end()),
                .align_corners = own.align_corners,
                .scale = own.scale};
  if (!at.scale.empty()) at.scale.resize(at.shape.size(), 1);
  return add(own.window[0] == 2 ? Op::upsample_linear : Op::upsample_cubic, {x}, at);
}

// Splits the channels into groups, reduces, and gives each channel its group's result.
Id Restatement::grouped_reduction(const Node& node, Op op, const std::vector<Id>& operands) {
  const Index groups = node.attributes.groups;
  const auto split = [&](Shape shape) {
    shape[1] /= groups;
    shape.insert(shape.begin() + 1, groups);
    if (length(shape) <= kMaxRank) return shape;
    shape[kMaxRank - 1] *= shape.back();  // Both are reduced.
    shape.pop_back();
    return shape;
  };
  const Shape fine = split(graph_[operands[0]].shape);
  Attributes over{.keepdim = true};
  for (int axis = 2; axis < length(fine); ++axis) over.axes.push_back(axis);
  const Id reduced = add(op, {add(Op::reshape, operands, {.shape = fine})}, over);
  const Id spread = add(Op::broadcast, {reduced}, {.shape = split(node.shape)});
  return add(Op::reshape, {spread}, {.shape = node.shape});
}

}  // namespace tailfuse::cuda
