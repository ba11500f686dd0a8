// avg_pool(x * a + b) == avg_pool(x) * a + b along the axes where a and b are constant, if both are
// finite and no padding counts. An average separates by axis, so the other axes are pooled after.
#include "rewrite/rules.h"

namespace tailfuse::rewrite {
namespace {

// The pool along only those axes where `chosen` equals `wanted`.
Id pool_along(Editor& editor, Id x, Attributes at, const std::vector<bool>& chosen, bool wanted) {
  bool pools = false;
  for (int i = 0; i < length(chosen); ++i) {
    if (chosen[i] != wanted) {
      at.window[i] = at.stride[i] = 1;
      at.padding[i] = 0;
    }
    pools = pools || at.window[i] > 1 || at.stride[i] > 1;
  }
  return pools ? editor.add(Op::avg_pool, {x}, at) : x;
}

}  // namespace

std::optional<Id> hoist_avg_pool(Editor& editor, const Node& node) {
  if (node.op != Op::avg_pool || !editor.has_one_user(node.operands[0])) return std::nullopt;
  Node f = editor[node.operands[0]];
  if (f.op != Op::mul_add && f.op != Op::mul && f.op != Op::add && f.op != Op::sub)
    return std::nullopt;
  if (editor[f.operands[0]].shape != f.shape) return std::nullopt;

  const Attributes& at = node.attributes;
  const int first = node.rank() - length(at.window);
  std::vector<bool> early(at.window.size());
  Index shrinks = 1;
  for (int i = 0; i < length(early); ++i) {
    const auto varies = [&](Id operand) {
      return varies_along(editor[operand], f.rank(), {first + i});
    };
    early[i] = (at.padding[i] == 0 || !at.count_include_pad) &&
               std::none_of(f.operands.begin() + 1, f.operands.end(), varies);
    if (early[i]) shrinks *= std::max<Index>(f.shape[first + i] / node.shape[first + i], 1);
  }
  const auto finite = [&](Id operand) { return editor.ensure(operand, Condition::finite); };
  if (shrinks < 2 || !std::all_of(f.operands.begin() + 1, f.operands.end(), finite))
    return std::nullopt;

  editor.note(concat("the pool runs before ", ir::info(f.op).name));
  f.operands[0] = pool_along(editor, f.operands[0], at, early, true);
  return pool_along(editor, editor.add(f.op, f.operands), at, early, false);
}

}  // namespace tailfuse::rewrite
