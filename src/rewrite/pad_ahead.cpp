// The direct method multiplies no padding, so each output near an end of a signal has taps of its
// own, and reads their weights for itself alone. With a long kernel it is faster to multiply zeros,
// for which the weights must be finite.
#include "rewrite/rules.h"

namespace tailfuse::rewrite {

std::optional<Id> pad_ahead(Editor& editor, const Node& node) {
  constexpr Index kLeastTaps = 8;  // In the padding.
  constexpr Index kLeastChannels = 16;
  if (node.op != Op::conv || node.rank() != 3 || is_empty(node) || !editor.may_alter_operands(node))
    return std::nullopt;
  Attributes at = node.attributes;
  const Index padding = at.padding[0];
  const auto pays = [&] {
    return padding >= kLeastTaps * at.stride[0] * at.dilation[0] &&
           editor[node.operands[1]].shape[1] >= kLeastChannels &&
           editor[node.operands[0]].shape[2] >= padding;
  };
  if (padding == 0 || !(editor.is_forced() || pays())) return std::nullopt;
  std::vector<Id> operands = node.operands;
  operands[0] = editor.add(Op::pad, {operands[0]}, {.before = {padding}, .after = {padding}});
  editor.watch(operands[1]);
  at.padding = {0};
  editor.note("the padding of a long conv is multiplied");
  return editor.add({.op = Op::conv,
                     .operands = std::move(operands),
                     .attributes = std::move(at),
                     .folding = node.folding,
                     .precision = node.precision});
}

}  // namespace tailfuse::rewrite
