// Tensors and contractions of a plan, as the five axes that kernels know.
#pragma once

#include <array>
#include <optional>

#include "cuda/policy.h"
#include "ir/sliding.h"
#include "plan/plan.h"

namespace tailfuse::cuda {

// With stride 0 on every axis of extent 1, so that they broadcast.
Shape broadcast_strides(const Shape& shape, Shape strides);
Shape broadcast_strides(const plan::Plan& plan, Id id);

// The one stride that walks axes [begin, end) in row-major order, if there is one.
std::optional<Index> merged_stride(const Shape& shape, const Shape& strides, int begin, int end);

// A convolution's values with 1-3 spatial axes, filled up with `missing`.
Axes as_axes(const Shape& values, Index missing);

// For the last three axes of a convolution or pool, of which only `spatial` may slide.
std::array<Slide, 3> slides(const ir::Graph& graph, const Node& node, int spatial);

// The slots of its views are left at 0.
Convolution describe_convolution(const plan::Plan& plan, const Node& node);

// A forward convolution in groups of one input channel.
bool is_depthwise(const ir::Graph& graph, const Node& node);

// How the contraction's operands are rounded. PyTorch never rounds a depthwise convolution's.
Rounding rounding_of(const ir::Graph& graph, const Node& node, const Policy& policy);

// Whether the contraction's packed weights outlast the call.
bool has_frozen_weights(const plan::Plan& plan, const Node& node, const Policy& policy);

// Whether some data is an error for the node: an index out of range, or an integer divisor of 0.
bool may_reject(const ir::Graph& graph, const Node& node);

// A linear layer's operand, if two strides reach all of its rows.
std::optional<View> as_matrix(const plan::Plan& plan, Id id);

// How the tensors of a contraction's tail map to the axes of its tiles.
class TileAxes {
 public:
  explicit TileAxes(const Node& contraction)
      : shape_(contraction.shape), linear_(contraction.op == Op::linear) {}

  int spatial() const { return linear_ ? 1 : length(shape_) - 2; }
  int channel_axis() const { return linear_ ? length(shape_) - 1 : 1; }
  Axes extents(const Shape& shape) const;
  // None if a linear layer's rows are not evenly spaced in this tensor.
  std::optional<View> view(const Shape& shape, const Shape& strides) const;

 private:
  Shape shape_;
  bool linear_;
};

}  // namespace tailfuse::cuda
