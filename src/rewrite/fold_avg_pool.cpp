// avg_pool(contraction(x, w)) is one contraction, where every window is whole. A linear layer pools
// its operands. A convolution becomes one with a longer stride, whose taps are sums of the old
// ones.
#include <cmath>
#include <numeric>

#include "rewrite/collapse.h"
#include "rewrite/rules.h"

namespace tailfuse::rewrite {
namespace {

// One spatial axis of a convolution and of the pool after it.
struct Axis {
  Size input, pooled;
  Index taps, stride, padding, dilation;
  Index window, pool_stride;
};

// The same axis of the forward convolution that replaces both.
struct Merged {
  std::vector<Span> taps{};  // Of the old kernel.
  Index step = 1;
  Index stride = 1;
  Index padding = 0;
};

// Tap t of a window's j-th position lies at j * stride + t * dilation.
std::optional<Merged> merge_forward(const Axis& a) {
  const Index size = (a.window - 1) * a.stride + (a.taps - 1) * a.dilation + 1;
  if (size > kMostSpans || a.stride > kMostSpans || a.pool_stride > kMostSpans) return std::nullopt;
  Merged merged{.taps = std::vector<Span>(size),
                .step = a.stride / std::gcd(a.stride, a.dilation),
                .stride = a.stride * a.pool_stride,
                .padding = a.padding};
  for (Index t = a.taps - 1; t >= 0; --t) {
    for (Index j = 0; j < a.window; ++j) {
      Span& span = merged.taps[j * a.stride + t * a.dilation];
      span = {t, span.count + 1};
    }
  }
  return merged;
}

// Window q takes input q * pool_stride / stride + e through the taps t that have
// 0 <= e * stride + t * dilation - padding < window.
std::optional<Merged> merge_transposed(const Axis& a) {
  if (a.pool_stride % a.stride != 0) return std::nullopt;
  Merged merged{.stride = a.pool_stride / a.stride};
  merged.padding = std::max<Index>(0, floor_div((a.taps - 1) * a.dilation - a.padding, a.stride));
  const Index last = (a.window - 1 + a.padding) / a.stride;
  // Taps of zeros, before the others or after them, give it as many outputs as the pool has.
  const Index spare = (a.input - (a.pooled - 1) * merged.stride).fixed();
  merged.padding = std::max(merged.padding, last + 1 - spare);
  const Index size =
      std::max(merged.padding + last + 1, spare + 2 * merged.padding - merged.stride + 1);
  if (size > kMostSpans) return std::nullopt;
  for (Index e = -merged.padding; e < size - merged.padding; ++e) {
    const Index low = a.padding - e * a.stride;
    merged.taps.push_back(multiples_between(low, low + a.window, a.dilation, a.taps));
  }
  return merged;
}

std::optional<Node> pooled_convolution(Editor& editor, const Node& conv, const Node& pool) {
  const int first = pool.rank() - length(pool.attributes.window);
  const bool transposed = conv.op == Op::conv_transpose;
  if (first < 2 || (transposed && conv.attributes.groups > 1)) return std::nullopt;
  Node result{
      .op = Op::conv, .operands = conv.operands, .attributes = {.groups = conv.attributes.groups}};
  Id& w = result.operands[1];
  if (transposed) {
    Shape axes = axis_range(0, conv.rank());
    std::swap(axes[0], axes[1]);
    w = editor.add(Op::permute, {w}, {.axes = axes});
  }
  const Attributes& at = conv.attributes;
  for (int axis = 2; axis < conv.rank(); ++axis) {
    const Axis both{.input = editor[conv.operands[0]].shape[axis],
                    .pooled = pool.shape[axis],
                    .taps = editor[w].shape[axis].fixed(),
                    .stride = at.stride[axis - 2],
                    .padding = at.padding[axis - 2],
                    .dilation = at.dilation[axis - 2],
                    .window = axis < first ? 1 : pool.attributes.window[axis - first],
                    .pool_stride = axis < first ? 1 : pool.attributes.stride[axis - first]};
    const std::optional<Merged> merged = transposed ? merge_transposed(both) : merge_forward(both);
    if (!merged) return std::nullopt;
    w = add_span_sum(editor, w, axis, merged->taps, merged->step);
    result.attributes.stride.push_back(merged->stride);
    result.attributes.padding.push_back(merged->padding);
  }
  w = editor.add(
      Op::mul,
      {w, editor.constant(1 / static_cast<double>(element_count(pool.attributes.window)))});
  return result;
}

Node pooled_linear(Editor& editor, Node linear, const Node& pool) {
  const auto pool_along = [&](int operand, const Shape& window, const Shape& stride) {
    if (element_count(window) == 1 && element_count(stride) == 1) return;
    Id& id = linear.operands[operand];
    Sizes shape = editor[id].shape;
    shape.insert(shape.begin(), 1);  // A pool needs an axis before those that it covers.
    id = editor.add(Op::avg_pool, {operand == 0 ? id : editor.reshape(id, shape)},
                    {.window = window, .stride = stride});
    shape = editor[id].shape;
    if (operand > 0) id = editor.reshape(id, Sizes(shape.begin() + 1, shape.end()));
  };
  Shape window = pool.attributes.window;
  Shape stride = pool.attributes.stride;
  pool_along(1, {window.back(), 1}, {stride.back(), 1});
  if (linear.operands.size() > 2) pool_along(2, {window.back()}, {stride.back()});
  window.back() = stride.back() = 1;
  pool_along(0, window, stride);
  return linear;
}

}  // namespace

std::optional<Id> fold_avg_pool(Editor& editor, const Node& node) {
  if (node.op != Op::avg_pool || !editor.may_alter_operands(node.operands[0])) return std::nullopt;
  const Node& product = editor[node.operands[0]];
  const Attributes& at = node.attributes;
  for (int i = 0, axis = node.rank() - length(at.window); i < length(at.window); ++i, ++axis) {
    if (at.padding[i] > 0 ||
        (node.shape[axis] - 1) * at.stride[i] + at.window[i] > product.shape[axis])
      return std::nullopt;
  }
  std::optional<Node> pooled = product.op == Op::linear ? pooled_linear(editor, product, node)
                                                        : pooled_convolution(editor, product, node);
  if (!pooled) return std::nullopt;
  // Neighbouring taps become alike, so their products with a large mean add up within the sum.
  const Index alike = product.op == Op::linear ? 1 : element_count(at.window);
  pooled->folding = folded_again(product.folding, {std::sqrt(static_cast<double>(alike))});
  return replace_if_cheaper(editor, node.operands[0], *pooled, "pool");
}

}  // namespace tailfuse::rewrite
