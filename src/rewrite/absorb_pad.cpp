// Models from TensorFlow pad one end of an axis more than the other, which takes an op of its own,
// and so a copy. A window that skips its padding needs none. Zeros can be skipped only if the
// weights are finite.
#include <cmath>

#include "rewrite/rules.h"

namespace tailfuse::rewrite {

std::optional<Id> absorb_pad(Editor& editor, const Node& node) {
  constexpr Index kLeastInputsForWeight = 256;  // For watching those in each call.
  const bool is_conv = node.op == Op::conv;
  if ((!is_conv && node.op != Op::max_pool) || node.attributes.ceil_mode || is_empty(node))
    return std::nullopt;
  const Node& pad = editor[node.operands[0]];
  if (pad.op != Op::pad || pad.attributes.fill != (is_conv ? 0 : -INFINITY) ||
      is_empty(editor[pad.operands[0]]))
    return std::nullopt;

  Attributes at = node.attributes;
  const int spatial = length(at.padding);
  at.after.assign(spatial, 0);
  for (int i = 0; i < length(pad.attributes.before); ++i) {
    const Size& before = pad.attributes.before[i];
    const Size& after = pad.attributes.after[i];
    if (!before.is_constant() || !after.is_constant()) return std::nullopt;
    if (before == 0 && after == 0) continue;
    const int axis = i + spatial - length(pad.attributes.before);
    if (axis < 0 || before < 0 || after < before) return std::nullopt;
    const Size taps = is_conv ? editor[node.operands[1]].shape[2 + axis] : at.window[axis];
    if (at.padding[axis] + after >= taps) return std::nullopt;
    at.padding[axis] += before.fixed();
    at.after[axis] = after - before;
    if (!is_conv && (2 * at.padding[axis] > taps || at.dilation[axis] > 1)) return std::nullopt;
  }
  if (is_conv) {
    const Id weights = node.operands[1];
    const auto pays = [&] {
      return editor.is_frozen(weights) ||
             element_count(pad.shape) >=
                 kLeastInputsForWeight * element_count(editor[weights].shape);
    };
    if (!editor.may_alter_operands(node) || !(editor.is_forced() || pays())) return std::nullopt;
    editor.watch(weights);
  }
  std::vector<Id> operands = node.operands;
  operands[0] = pad.operands[0];
  editor.note(concat("a pad joins the padding of ", ir::info(node.op).name));
  return editor.add({.op = node.op,
                     .operands = std::move(operands),
                     .attributes = std::move(at),
                     .folding = node.folding,
                     .precision = node.precision});
}

}  // namespace tailfuse::rewrite
