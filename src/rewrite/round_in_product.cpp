// linear(x, to_bfloat16(w)) needs no rounded copy of w, if the product itself rounds what it reads.
// Autocast writes that for every layer, on every call.
#include "rewrite/rules.h"

namespace tailfuse::rewrite {
namespace {

// The same views of the float32 value that was rounded, if nothing else reads them.
std::optional<Id> unrounded(Editor& editor, Id id) {
  const Node& node = editor[id];
  if (!editor.has_one_user(id)) return std::nullopt;
  if (node.op == Op::to_bfloat16) return node.operands[0];
  if (node.op != Op::permute) return std::nullopt;
  const std::optional<Id> below = unrounded(editor, node.operands[0]);
  return below ? std::optional(editor.permute(*below, node.attributes.axes)) : std::nullopt;
}

}  // namespace

std::optional<Id> round_in_product(Editor& editor, const Node& node) {
  if (node.op != Op::linear || node.precision != Dtype::bfloat16 ||
      editor.is_frozen(node.operands[1]))
    return std::nullopt;
  const std::optional<Id> weights = unrounded(editor, node.operands[1]);
  if (!weights) return std::nullopt;
  Node product = node;
  product.operands[1] = *weights;
  product.must_round = true;
  editor.note("a linear layer rounds its weights as it reads them");
  return editor.add(std::move(product));
}

}  // namespace tailfuse::rewrite
