// norm(x + c) == norm(x), where c is finite and the same for all elements that share a mean.
#include "rewrite/rules.h"

namespace tailfuse::rewrite {

std::optional<Id> drop_norm_addend(Editor& editor, const Node& node) {
  if (node.op != Op::layer_norm && node.op != Op::group_norm && node.op != Op::instance_norm &&
      node.op != Op::batch_norm) {
    return std::nullopt;
  }
  Attributes shared = normalised_elements(node);
  if (shared.groups > 1 && shared.groups < node.shape[1]) shared.axes.push_back(1);

  const auto without_addend = [&](Id id) {
    const Node& sum = editor[id];
    if ((sum.op != Op::add && sum.op != Op::sub) || !editor.has_one_user(id)) return id;
    for (int kept = 0; kept < (sum.op == Op::add ? 2 : 1); ++kept) {
      const Id addend = sum.operands[1 - kept];
      const Node& x = editor[sum.operands[kept]];
      if (x.op != Op::constant && x.shape == node.shape &&
          !varies_along(editor[addend], node.rank(), shared.axes) &&
          editor.ensure(addend, Condition::finite)) {
        editor.note(concat("an addend cancels in ", ir::info(node.op).name));
        return sum.operands[kept];
      }
    }
    return id;
  };

  Node norm = node;
  for (Id before = -1; before != norm.operands[0];) {
    before = norm.operands[0];
    norm.operands[0] = without_addend(before);
  }
  return editor.add(norm);
}

}  // namespace tailfuse::rewrite
