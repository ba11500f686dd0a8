// A strided convolution is one of stride 1 over the phases of its input, taken as channels, and
// Winograd's algorithm applies to that. Both operands are padded with zeros to whole strides, so
// both must be finite.
#include <cmath>

#include "rewrite/rules.h"

namespace tailfuse::rewrite {
namespace {

constexpr Index kLeastWide = 16;  // So many channels stay innermost.

// The copies of the input must cost less than Winograd saves, and little must be lost where the
// error budget does not let it run.
bool splitting_pays(const Editor& editor, const Node& node) {
  constexpr double kMostPadding = 1.45;
  constexpr double kMostProducts = 0.6;
  constexpr double kLeastSavedPerInput = 64;
  constexpr Index kLeastPositions = 256;
  constexpr double kPatch = 4;  // Outputs along an axis.
  const Shape kernel = fixed(editor[node.operands[1]].shape);
  double padding = 1;
  double products = 1;
  auto uses = static_cast<double>(kernel[0]);  // Of an input.
  for (int axis = 2; axis < node.rank(); ++axis) {
    const auto stride = static_cast<double>(node.attributes.stride[axis - 2]);
    const auto size = static_cast<double>(kernel[axis]);
    const double taps = std::ceil(size / stride);
    if (taps > kPatch + 1) return false;
    padding *= taps * stride / size;
    products *= (kPatch + taps - 1) / kPatch * stride / size;
    uses *= size / stride;
  }
  if (padding > kMostPadding || products > kMostProducts ||
      uses * (0.75 - products) < kLeastSavedPerInput)
    return false;
  // Threads share the copies of one narrow sample by channels, and its convolution by rows. Unless
  // it is large, they then spend what is saved on fetching from each other's caches.
  const bool is_narrow = kernel[1] < kLeastWide && node.shape[0] == 1;
  return flops_of(editor.graph(), node) >= (is_narrow ? 1'000'000'000 : 100'000'000) &&
         element_count(node.shape) / kernel[0] >= kLeastPositions;
}

// Pads or cuts each spatial axis to so many strides.
Id in_whole_strides(Editor& editor, Id id, const Sizes& before, const Sizes& steps,
                    const Shape& stride) {
  const Sizes& shape = editor[id].shape;
  const Sizes none(steps.size());
  Sizes after;
  Sizes end = {shape[0], shape[1]};
  for (int i = 0; i < length(steps); ++i) {
    end.push_back(steps[i] * stride[i]);
    after.push_back(std::max<Size>(end.back() - before[i] - shape[i + 2], 0));
  }
  if (before != none || after != none)
    id = editor.add(Op::pad, {id}, {.before = before, .after = after});
  if (editor[id].shape == end) return id;
  return editor.add(Op::slice, {id}, {.shape = end});
}

// The copy that this takes has either the channels or the last axis innermost.
Id phases_as_channels(Editor& editor, Id id, const Shape& stride, bool channels_last) {
  const Sizes& shape = editor[id].shape;
  const int rank = length(shape);
  Sizes split = {shape[0], shape[1]};
  Sizes merged = {shape[0], shape[1] * element_count(stride)};
  Shape order = {0, 1};
  for (int i = 0; i < length(stride); ++i) {
    merged.push_back(shape[i + 2] / stride[i]);
    split.insert(split.end(), {merged.back(), stride[i]});
    order.insert(order.begin() + i + 1, 2 * i + 3);
    order.push_back(2 * i + 2);
  }
  Shape back = axis_range(0, rank);
  if (channels_last) {
    std::rotate(order.begin() + 1, order.begin() + rank, order.end());
    std::rotate(merged.begin() + 1, merged.begin() + 2, merged.end());
    std::rotate(back.begin() + 1, back.end() - 1, back.end());
  }
  id = editor.add(Op::permute, {editor.reshape(id, split)}, {.axes = order});
  id = editor.reshape(editor.add(Op::copy, {id}), merged);  // A view would not be frozen.
  return channels_last ? editor.add(Op::permute, {id}, {.axes = back}) : id;
}

}  // namespace

std::optional<Id> split_stride(Editor& editor, const Node& node) {
  const Attributes& at = node.attributes;
  if (node.op != Op::conv || at.groups > 1 || element_count(at.stride) == 1 ||
      element_count(at.dilation) > 1 || is_empty(node) || !editor.may_alter_operands(node) ||
      !(editor.is_forced() || splitting_pays(editor, node)))
    return std::nullopt;
  const Shape kernel = fixed(editor[node.operands[1]].shape);
  Sizes taps;
  Sizes steps;
  for (int axis = 2; axis < node.rank(); ++axis) {
    if (kernel[axis] < at.stride[axis - 2]) return std::nullopt;
    taps.emplace_back(ceil_div(kernel[axis], at.stride[axis - 2]));
    steps.push_back(node.shape[axis] + taps.back() - 1);
  }
  Node result{.op = Op::conv,
              .operands = node.operands,
              .folding = node.folding,
              .precision = node.precision};
  const Id x =
      in_whole_strides(editor, node.operands[0], ir::constant_sizes(at.padding), steps, at.stride);
  const Id w = in_whole_strides(editor, node.operands[1], Sizes(taps.size()), taps, at.stride);
  if (w != node.operands[1]) editor.watch(x);
  if (x != node.operands[0]) editor.watch(w);
  result.operands[0] = phases_as_channels(editor, x, at.stride, kernel[1] >= kLeastWide);
  result.operands[1] = phases_as_channels(editor, w, at.stride, false);
  editor.note("the phases of a strided conv become channels");
  return editor.add(result);
}

}  // namespace tailfuse::rewrite
