// sum(contraction(x, w)) is a smaller contraction of sums, and so is a mean: over the batch, of x;
// over the channels, of w; and over positions, of the part of x that each tap meets.
#include "rewrite/collapse.h"
#include "rewrite/rules.h"

namespace tailfuse::rewrite {
namespace {

// Leaves the convolution one output along the axis: the sum of those that it had.
void sum_positions(Editor& editor, Node& conv, int axis) {
  Attributes& at = conv.attributes;
  const int i = axis - 2;
  const bool transposed = conv.op == Op::conv_transpose;
  const Index extent = editor[conv.operands[0]].shape[axis].fixed();
  const Index outputs = conv.shape[axis].fixed();
  Index taps = editor[conv.operands[1]].shape[axis].fixed();

  std::vector<Span> spans(taps);
  for (Index tap = 0; tap < taps; ++tap) {
    const Index shift = at.padding[i] - tap * at.dilation[i];
    if (transposed) {  // Input j reaches output j * stride - shift. The taps run backwards.
      spans[taps - 1 - tap] = multiples_between(shift, shift + outputs, at.stride[i], extent);
    } else {  // Output p reads input p * stride - shift.
      const Span readers = multiples_between(shift, shift + extent, at.stride[i], outputs);
      if (readers.count > 0) spans[tap] = {readers.first * at.stride[i] - shift, readers.count};
    }
  }
  if (std::ranges::all_of(spans, [&](Span span) { return span.count == extent; })) {
    for (int operand = 0; operand < 2; ++operand)
      conv.operands[operand] =
          editor.add(Op::sum, {conv.operands[operand]}, {.axes = {axis}, .keepdim = true});
    taps = 1;
  } else {
    conv.operands[0] =
        add_span_sum(editor, conv.operands[0], axis, spans, transposed ? 1 : at.stride[i]);
  }
  at.stride[i] = at.dilation[i] = 1;
  at.padding[i] = transposed ? taps - 1 : 0;
  if (transposed) at.output_padding[i] = 0;
}

// Fails the probe if the output channels' weights are so alike that their sum, and so the error of
// a product with it, is over twice as large as with independent ones. For n channels, that is where
// (n mean)^2 > 4 n (variance + mean^2). A variance shares its mean's pass over the weights.
void watch_alikeness(Editor& editor, Id mean_of_weights) {
  const Node& mean = editor[mean_of_weights];
  const Id w = mean.operands[0];
  const auto channels = static_cast<double>(editor[w].shape[mean.attributes.axes[0]].fixed());
  const Id variance = editor.add(Op::centred_variance, {w, mean_of_weights}, mean.attributes);
  const Id square = editor.add(Op::mul, {mean_of_weights, mean_of_weights});
  const Id left = editor.add(Op::mul_add, {square, editor.constant(1 - channels / 4), variance});
  const Attributes whole{.axes = axis_range(0, mean.rank()), .keepdim = true};
  editor.watch(editor.add(Op::sqrt, {editor.add(Op::sum, {left}, whole)}));
}

}  // namespace

std::optional<Id> fold_sum(Editor& editor, const Node& node) {
  if ((node.op != Op::sum && node.op != Op::mean) || node.attributes.groups > 1 ||
      !editor.may_alter_operands(node.operands[0]))
    return std::nullopt;
  Node product = editor[node.operands[0]];
  std::vector<Id>& operands = product.operands;
  const auto reduce = [&](int operand, Index axis) {
    operands[operand] = editor.add(node.op, {operands[operand]}, {.axes = {axis}, .keepdim = true});
  };
  const auto scale = [&](int operand, double factor) {
    if (factor != 1)
      operands[operand] = editor.add(Op::mul, {operands[operand], editor.constant(factor)});
  };

  const bool has_bias = operands.size() > 2;
  Attributes rest{.keepdim = true};
  Size samples = 1;
  double positions = 1;
  for (const Index axis : node.attributes.axes) {
    const Size& extent = product.shape[axis];
    if (extent == 1) continue;
    if (axis == channel_axis(product) && product.attributes.groups == 1) {
      reduce(1, product.op == Op::conv_transpose ? 1 : 0);
      if (has_bias) reduce(2, 0);
    } else if (axis == 0 || product.op == Op::linear) {
      reduce(0, axis);
      samples *= extent;
    } else if (axis > 1 && editor[operands[1]].shape[axis] <= kMostSpans) {
      sum_positions(editor, product, static_cast<int>(axis));
      positions *= static_cast<double>(extent.fixed());
    } else {
      rest.axes.push_back(axis);
    }
  }
  if (operands == editor[node.operands[0]].operands) return std::nullopt;
  if (node.op == Op::mean) scale(0, 1 / positions);
  if (node.op == Op::sum && has_bias) scale(2, static_cast<double>(samples.fixed()) * positions);

  const Node& before = editor[node.operands[0]];
  const bool sums_only_channels = operands[0] == before.operands[0];
  product.folding = folded_again(before.folding, {.growth = 1, .gentle = sums_only_channels});
  std::optional<Id> mean_of_weights;
  if (sums_only_channels && editor.is_budgeted()) {
    mean_of_weights = editor.add(Op::mean, {before.operands[1]}, editor[operands[1]].attributes);
    operands[1] = *mean_of_weights;
    if (node.op == Op::sum)
      scale(1, static_cast<double>(before.shape[channel_axis(before)].fixed()));
  }
  const std::optional<Id> folded =
      replace_if_cheaper(editor, node.operands[0], product, ir::info(node.op).name);
  if (folded && mean_of_weights) watch_alikeness(editor, *mean_of_weights);
  return folded && !rest.axes.empty() ? editor.add(node.op, {*folded}, rest) : folded;
}

}  // namespace tailfuse::rewrite
