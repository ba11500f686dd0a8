#include "ir/sliding.h"

#include <numeric>

namespace tailfuse::ir {

Index Sliding::tap_step() const {
  return mode == Mode::transposed ? stride / std::gcd(stride, dilation) : 1;
}

Index Sliding::input_step() const {
  return mode == Mode::transposed ? -dilation / std::gcd(stride, dilation) : dilation;
}

Taps Sliding::taps(Index out) const {
  if (mode == Mode::spans) return spans[out];
  if (mode == Mode::adaptive) {
    const Range range = input_range({out, out + 1});
    return {.first = 0, .count = range.size(), .input = range.begin};
  }
  if (mode == Mode::forward) {
    const Index start = out * stride - padding;
    if (start >= 0 && start + (kernel - 1) * dilation < input) return {0, kernel, start};
    const Index first = std::max<Index>(0, ceil_div(-start, dilation));
    const Index end = std::min(kernel, ceil_div(input - start, dilation));
    return first < end ? Taps{first, end - first, start + first * dilation} : Taps{};
  }
  // Input i reaches `out` through tap k where i * stride - padding + k * dilation == out. The
  // solutions k are evenly spaced: they are the phase of `out`.
  const Index step = tap_step();
  const Index back = -input_step();
  for (Index k = 0; k < std::min(kernel, step); ++k) {
    if ((out + padding - k * dilation) % stride != 0) continue;
    const Index i = (out + padding - k * dilation) / stride;
    const Index skipped = std::max<Index>(0, ceil_div(i - (input - 1), back));
    const Index end = std::min(ceil_div(kernel - k, step), floor_div(i, back) + 1);
    return skipped < end ? Taps{k + skipped * step, end - skipped, i - skipped * back} : Taps{};
  }
  return {};
}

Range Sliding::input_range(Range out) const {
  if (out.empty()) return {};
  if (mode == Mode::adaptive)
    return {out.begin * input / output, ceil_div(out.end * input, output)};
  if (mode == Mode::spans) {
    Range hull{input, 0};
    for (Index o = out.begin; o < out.end; ++o) {
      const Taps& span = spans[o];
      if (span.count == 0) continue;
      hull = {std::min(hull.begin, span.input),
              std::max(hull.end, span.input + (span.count - 1) * dilation + 1)};
    }
    return hull.empty() ? Range{} : hull;
  }
  const Index reach = (kernel - 1) * dilation;
  Range range = mode == Mode::forward ? Range{out.begin * stride - padding,
                                              (out.end - 1) * stride - padding + reach + 1}
                                      : Range{ceil_div(out.begin + padding - reach, stride),
                                              (out.end - 1 + padding) / stride + 1};
  range = {std::max<Index>(range.begin, 0), std::min(range.end, input)};
  return range.empty() ? Range{} : range;
}

Index Sliding::taps_with_padding(Index out) const {
  return std::min(kernel, input + 2 * padding - out * stride);
}

std::vector<Sliding> sliding_axes(const Graph& graph, const Node& node) {
  const Attributes& at = node.attributes;
  const Shape& x = graph[node.operands[0]].shape;
  const bool adaptive = is_adaptive(node.op);
  const bool spans = node.op == Op::span_sum;
  const auto first =
      spans ? static_cast<int>(at.axes[0]) : node.rank() - length(adaptive ? at.shape : at.stride);
  std::vector<Sliding> axes(node.shape.size());
  for (int axis = 0; axis < node.rank(); ++axis) {
    Sliding& sliding = axes[axis];
    sliding.output = node.shape[axis];
    sliding.input = axis < first ? sliding.output : x[axis];
    if (axis < first || (spans && axis > first)) continue;
    if (adaptive || spans) {
      sliding.mode = adaptive ? Sliding::Mode::adaptive : Sliding::Mode::spans;
      sliding.stride = std::max<Index>(1, sliding.input / sliding.output);  // Only guides tiling.
      if (spans) sliding.dilation = at.stride[0];
      for (int j = 0; j < length(at.window); ++j)
        sliding.spans.push_back({.first = 0, .count = at.window[j], .input = at.padding[j]});
      continue;
    }
    const int i = axis - first;
    if (node.op == Op::conv_transpose) sliding.mode = Sliding::Mode::transposed;
    sliding.kernel = at.window.empty() ? graph[node.operands[1]].shape[axis] : at.window[i];
    sliding.stride = at.stride[i];
    sliding.padding = at.padding[i];
    sliding.dilation = at.dilation.empty() ? 1 : at.dilation[i];
  }
  return axes;
}

std::vector<Sliding> sliding_of_layer(const Graph& graph, const Node& gradient) {
  const Attributes& at = gradient.attributes;
  const Shape& x = graph[gradient.operands[0]].shape;
  std::vector<Sliding> axes = {{.input = x[0], .output = x[0]}, {}};
  for (int i = 0; i < length(at.window); ++i) {
    axes.push_back({.input = x[2 + i],
                    .output = graph[gradient.operands[1]].shape[2 + i],
                    .kernel = at.window[i],
                    .stride = at.stride[i],
                    .padding = at.padding[i],
                    .dilation = at.dilation[i]});
  }
  return axes;
}

}  // namespace tailfuse::ir
