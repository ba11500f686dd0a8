// conv(upsample(x), w) == conv_transpose(x, v) with the factor as its stride, where each factor is
// whole and x and w are finite. The taps that meet copies of one input are summed into one of v.
#include "rewrite/collapse.h"
#include "rewrite/rules.h"

namespace tailfuse::rewrite {

std::optional<Id> fold_upsample(Editor& editor, const Node& node) {
  constexpr Index kLeastOutputsPerTap = 8;  // Unless frozen, they are summed on each call.
  if (node.op != Op::conv || node.attributes.groups > 1 || !editor.may_alter_operands(node))
    return std::nullopt;
  const Node& upsample = editor[node.operands[0]];
  if (upsample.op != Op::upsample) return std::nullopt;
  const Sizes& x = editor[upsample.operands[0]].shape;
  const Sizes& kernel = editor[node.operands[1]].shape;
  const bool pays = editor.is_frozen(node.operands[1]) ||
                    element_count(node.shape) / kLeastOutputsPerTap >= element_count(kernel);
  if (x[1] != upsample.shape[1] || !(pays || editor.is_forced())) return std::nullopt;

  Shape axes = axis_range(0, node.rank());
  std::swap(axes[0], axes[1]);
  Node result{.op = Op::conv_transpose,
              .operands = node.operands,
              .folding = folded_again(node.folding, {.growth = 1, .gentle = true})};
  result.operands[0] = upsample.operands[0];
  Id& w = result.operands[1] = editor.add(Op::permute, {node.operands[1]}, {.axes = axes});
  const Attributes& at = node.attributes;
  for (int axis = 2; axis < node.rank(); ++axis) {
    const Index factor = (upsample.shape[axis] / x[axis]).fixed();
    const Index taps = kernel[axis].fixed();
    if (factor * x[axis] != upsample.shape[axis] || at.stride[axis - 2] > 1 ||
        at.dilation[axis - 2] > 1 || at.padding[axis - 2] >= taps || taps + factor > kMostSpans)
      return std::nullopt;
    // Copy j of an input meets tap t at the output that lies taps - 1 - t + j past the first.
    std::vector<Span> spans(taps + factor - 1);
    for (Index k = 0; k < length(spans); ++k)
      spans[k] = multiples_between(taps - 1 - k, taps - 1 - k + factor, 1, taps);
    w = add_span_sum(editor, w, axis, spans, 1);
    result.attributes.stride.push_back(factor);
    result.attributes.padding.push_back(taps - 1 - at.padding[axis - 2]);
  }
  const Id id = editor.add(result);
  editor.watch(id);
  editor.note("an upsampling moves into the weights of conv");
  return id;
}

}  // namespace tailfuse::rewrite
