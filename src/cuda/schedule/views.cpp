#include "cuda/schedule/views.h"

#include "cuda/schedule/storage.h"

namespace tailfuse::cuda {
namespace {

Index product(const Shape& shape, int begin, int end) {
  return element_count(Shape(shape.begin() + begin, shape.begin() + end));
}

}  // namespace

Shape broadcast_strides(const Shape& shape, Shape strides) {
  for (int axis = 0; axis < length(shape); ++axis) {
    if (shape[axis] == 1) strides[axis] = 0;
  }
  return strides;
}

Shape broadcast_strides(const plan::Plan& plan, Id id) {
  const Shape& shape = plan.graph[id].shape;
  const Shape& strides = plan.placements[id].strides;
  return broadcast_strides(shape, strides.empty() ? dense_strides(shape) : strides);
}

std::optional<Index> merged_stride(const Shape& shape, const Shape& strides, int begin, int end) {
  Index stride = 0;
  Index covered = 1;
  for (int axis = end - 1; axis >= begin; --axis) {
    if (shape[axis] == 1) continue;
    if (covered == 1) stride = strides[axis];
    if (strides[axis] != stride * covered) return std::nullopt;
    covered *= shape[axis];
  }
  return stride;
}

Axes as_axes(const Shape& values, Index missing) {
  const int rank = length(values);
  return {values[0], values[1], rank > 4 ? values[rank - 3] : missing,
          rank > 3 ? values[rank - 2] : missing, values[rank - 1]};
}

std::array<Slide, 3> slides(const ir::Graph& graph, const Node& node, int spatial) {
  const std::vector<Sliding> axes = ir::sliding_axes(graph, node);
  std::array<Slide, 3> result{};
  for (int i = 0; i < 3; ++i) {
    const Sliding axis = 3 - i <= spatial ? axes[node.rank() - 3 + i] : Sliding{};
    result[i] = {.transposed = axis.mode == Sliding::Mode::transposed,
                 .input = axis.input,
                 .output = axis.output,
                 .kernel = axis.kernel,
                 .stride = axis.stride,
                 .padding = axis.padding,
                 .dilation = axis.dilation};
  }
  return result;
}

Convolution describe_convolution(const plan::Plan& plan, const Node& node) {
  const auto view = [&](Id id) {
    return View{0, as_axes(plan.graph[id].shape, 1), as_axes(broadcast_strides(plan, id), 0), false,
                format_of(plan, id)};
  };
  const Index groups = node.attributes.groups;
  View w = view(node.operands[1]);
  w.extent.n /= groups;
  const Index group_stride = w.extent.n * w.stride.n;
  if (node.op == Op::conv_transpose) {
    std::swap(w.extent.n, w.extent.c);
    std::swap(w.stride.n, w.stride.c);
  }
  const auto [d, h, width] = slides(plan.graph, node, node.rank() - 2);
  return {view(node.operands[0]), w, d, h, width, group_stride};
}

bool is_depthwise(const ir::Graph& graph, const Node& node) {
  return node.op == Op::conv && node.attributes.groups > 1 && graph[node.operands[1]].shape[1] == 1;
}

Rounding rounding_of(const ir::Graph& graph, const Node& node, const Policy& policy) {
  if (is_depthwise(graph, node)) return Rounding::none;
  return node.precision == Dtype::bfloat16  ? Rounding::bfloat16
         : node.precision == Dtype::float16 ? Rounding::float16
                                            : policy.rounding;
}

bool has_frozen_weights(const plan::Plan& plan, const Node& node, const Policy& policy) {
  return policy.freeze && plan.graph[stored_root(plan, node.operands[1])].op == Op::param;
}

bool may_reject(const ir::Graph& graph, const Node& node) {
  if (node.is_float() || !ir::divides(node.op)) return ir::first_indices(node.op) > 0;
  const Node& divisor = graph[node.operands[1]];
  return divisor.op != Op::constant || divisor.value == 0;
}

std::optional<View> as_matrix(const plan::Plan& plan, Id id) {
  const Shape& shape = plan.graph[id].shape;
  const Shape strides = broadcast_strides(plan, id);
  const int last = length(shape) - 1;
  for (int split = 0; split <= last; ++split) {
    const auto outer = merged_stride(shape, strides, 0, split);
    const auto inner = merged_stride(shape, strides, split, last);
    if (!outer || !inner) continue;
    return View{0,
                {product(shape, 0, split), product(shape, split, last), 1, 1, shape[last]},
                {*outer, *inner, 0, 0, strides[last]},
                false,
                format_of(plan, id)};
  }
  return std::nullopt;
}

Axes TileAxes::extents(const Shape& shape) const {
  if (!linear_) return as_axes(shape, 1);
  return {1, product(shape, 0, length(shape) - 1), 1, 1, shape.back()};
}

std::optional<View> TileAxes::view(const Shape& shape, const Shape& strides) const {
  if (!linear_) return View{0, extents(shape), as_axes(strides, 0)};
  const auto rows = merged_stride(shape_, strides, 0, length(shape_) - 1);
  if (!rows) return std::nullopt;
  return View{0, extents(shape), {0, *rows, 0, 0, strides.back()}};
}

}  // namespace tailfuse::cuda
