// A transposed convolution to very few channels leaves lanes empty, and reads its input again for
// each phase. With the phases as more channels it is a plain convolution, and then a pixel shuffle.
#include "rewrite/rules.h"

namespace tailfuse::rewrite {
namespace {

// The result takes two more passes, and the weights one unless they are frozen.
bool merging_pays(const Editor& editor, const Node& node) {
  constexpr Index kMostChannels = 2;
  constexpr double kMostPadding = 1.4;
  constexpr Index kLeastTerms = 16;
  constexpr Index kLeastPositions = 128;
  const Shape kernel = fixed(editor[node.operands[1]].shape);
  double padding = 1;
  for (int axis = 2; axis < node.rank(); ++axis)
    padding *= static_cast<double>(round_up(kernel[axis], node.attributes.stride[axis - 2])) /
               static_cast<double>(kernel[axis]);
  return kernel[1] <= kMostChannels && padding <= kMostPadding &&
         element_count(kernel) / kernel[1] >= kLeastTerms * element_count(node.attributes.stride) &&
         element_count(editor[node.operands[0]].shape) / kernel[0] >= kLeastPositions;
}

// [in, out, taps * stride...] becomes [out * phases, in, taps...], with the taps reversed.
Id weights_by_phase(Editor& editor, Id w, const Shape& stride) {
  const Sizes& kernel = editor[w].shape;
  Sizes split = {kernel[0], kernel[1]};
  Sizes merged = {kernel[1] * element_count(stride), kernel[0]};
  Shape order = {1, 0};
  Attributes reversal{.stride = {1, 1}, .start = {0, 0}};
  for (int i = 0; i < length(stride); ++i) {
    const Size taps = kernel[i + 2] / stride[i];
    merged.push_back(taps);
    split.insert(split.end(), {taps, stride[i]});
    reversal.stride.insert(reversal.stride.end(), {-1, 1});
    reversal.start.insert(reversal.start.end(), {taps - 1, 0});
    order.insert(order.begin() + i + 1, 2 * i + 3);
    order.push_back(2 * i + 2);
  }
  reversal.shape = split;
  w = editor.add(Op::slice, {editor.reshape(w, split)}, reversal);
  return editor.reshape(editor.add(Op::copy, {editor.add(Op::permute, {w}, {.axes = order})}),
                        merged);
}

Id shuffled(Editor& editor, Id y, const Shape& stride) {
  const Sizes& shape = editor[y].shape;
  const int spatial = length(stride);
  Sizes merged = {shape[0], shape[1] / element_count(stride)};
  Sizes split = merged;
  Shape order = {0, 1};
  split.insert(split.end(), stride.begin(), stride.end());
  for (int i = 0; i < spatial; ++i) {
    split.push_back(shape[i + 2]);
    merged.push_back(shape[i + 2] * stride[i]);
    order.insert(order.end(), {2 + spatial + i, 2 + i});
  }
  return editor.reshape(editor.add(Op::permute, {editor.reshape(y, split)}, {.axes = order}),
                        merged);
}

}  // namespace

std::optional<Id> merge_phases(Editor& editor, const Node& node) {
  const Attributes& at = node.attributes;
  if (node.op != Op::conv_transpose || at.groups > 1 || element_count(at.stride) == 1 ||
      element_count(at.dilation) > 1 || is_empty(node) || !editor.may_alter_operands(node) ||
      !(editor.is_forced() || merging_pays(editor, node)))
    return std::nullopt;
  const Sizes& x = editor[node.operands[0]].shape;
  Id w = node.operands[1];
  Node result{.op = Op::conv,
              .operands = {node.operands[0]},
              .folding = node.folding,
              .precision = node.precision};
  Sizes zeros;
  Sizes start = {0, 0};
  for (int i = 0; i < length(at.stride); ++i) {
    const Index size = editor[w].shape[i + 2].fixed();
    const Index stride = at.stride[i];
    if (size < stride) return std::nullopt;
    const Index taps = ceil_div(size, stride);
    zeros.emplace_back(taps * stride - size);
    // Steps of a stride that neither end needs.
    const Size at_end = x[i + 2] + taps - 1 - ceil_div(at.padding[i] + node.shape[i + 2], stride);
    const Index spare = std::min(at.padding[i] / stride, at_end.fixed());
    if (spare >= taps) return std::nullopt;
    result.attributes.padding.push_back(taps - 1 - spare);
    start.emplace_back(at.padding[i] - spare * stride);
  }
  const Sizes none(zeros.size());
  if (zeros != none) w = editor.add(Op::pad, {w}, {.before = none, .after = zeros});
  result.operands.push_back(weights_by_phase(editor, w, at.stride));
  Id y = editor.add(result);
  if (zeros != none) editor.watch(y);  // They must not meet an infinite input.
  y = shuffled(editor, y, at.stride);
  if (editor[y].shape != node.shape)
    y = editor.add(Op::slice, {y}, {.shape = node.shape, .start = start});
  editor.note("the phases of conv_transpose become channels");
  if (node.operands.size() < 3) return y;
  Sizes channels(node.rank(), 1);
  channels[1] = node.shape[1];
  return editor.add(Op::add, {y, editor.reshape(node.operands[2], channels)});
}

}  // namespace tailfuse::rewrite
