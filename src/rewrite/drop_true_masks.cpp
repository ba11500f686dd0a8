// Hugging Face builds each encoder's mask from `position >= 0`. That is always true, but would make
// a mask of the keys as wide as the scores.
#include "rewrite/rules.h"

namespace tailfuse::rewrite {
namespace {

bool counts_from_zero(const Editor& editor, Id id) {
  const Node& node = editor[editor.graph().view_root(id)];
  if (node.op == Op::arange)
    return node.attributes.stride[0] == 1 && alike(node.attributes.start[0], 0);
  return node.op == Op::add && editor[node.operands[1]].op == Op::constant &&
         editor[node.operands[1]].value == 0 && counts_from_zero(editor, node.operands[0]);
}

bool is_true(const Editor& editor, Id id) {
  const Node& node = editor[editor.graph().view_root(id)];
  if (node.op == Op::full) return node.attributes.fill != 0;
  if (node.op != Op::greater_equal) return false;
  const Node& least = editor[node.operands[1]];
  return least.op == Op::constant && least.value <= 0 && counts_from_zero(editor, node.operands[0]);
}

}  // namespace

std::optional<Id> drop_true_masks(Editor& editor, const Node& node) {
  if (node.dtype != Dtype::boolean) return std::nullopt;
  for (int i = 0; i < 2 && node.op == Op::bitwise_and; ++i) {
    if (is_true(editor, node.operands[i]) && editor[node.operands[1 - i]].op != Op::constant)
      return editor.broadcast(node.operands[1 - i], node.shape);
  }
  return std::nullopt;
}

}  // namespace tailfuse::rewrite
