// contraction(x, w, b) + c == contraction(x, w, b + c), where c varies with the channel alone.
#include "rewrite/rules.h"

namespace tailfuse::rewrite {

std::optional<Id> fold_bias(Editor& editor, const Node& node) {
  if (node.op != Op::add && node.op != Op::sub) return std::nullopt;
  for (int i = 0; i < (node.op == Op::add ? 2 : 1); ++i) {
    const Node& product = editor[node.operands[i]];
    if (!ir::has_weights(product) || !editor.has_one_user(node.operands[i])) continue;
    const int channel = channel_axis(product);
    const Node& addend = editor[node.operands[1 - i]];
    if (product.shape != node.shape || varies_within_channel(addend, product)) continue;
    // With as many channels as elements, it saves nothing.
    Sizes others = node.shape;
    others[channel] = 1;
    if (alike(element_count(others), 1)) continue;

    Id bias = node.operands[1 - i];
    if (addend.op != Op::constant) bias = editor.reshape(bias, {addend.shape[channel]});
    if (product.operands.size() > 2) {
      bias = editor.add(node.op, {product.operands[2], bias});
    } else if (addend.op == Op::constant || addend.shape[channel] != node.shape[channel]) {
      continue;
    } else if (node.op == Op::sub) {
      bias = editor.add(Op::neg, {bias});
    }
    editor.note(concat("an addend joins the bias of ", ir::info(product.op).name));
    return editor.with_operands(product, {product.operands[0], product.operands[1], bias});
  }
  return std::nullopt;
}

}  // namespace tailfuse::rewrite
