#include "rewrite/affine.h"

namespace tailfuse::rewrite {

std::optional<Node> affine_map(const Editor& editor, Id id) {
  const Op op = editor[id].op;
  if (op != Op::mul && op != Op::add && op != Op::sub && op != Op::mul_add && op != Op::sub_mul)
    return std::nullopt;
  Node f = editor[id];
  if ((f.op == Op::mul || f.op == Op::add) && editor[f.operands[0]].shape != f.shape)
    std::swap(f.operands[0], f.operands[1]);
  if (!editor.has_one_user(id) || editor[f.operands[0]].shape != f.shape) return std::nullopt;
  return f;
}

bool is_uniform_along(const Editor& editor, const Node& f, int axis) {
  return std::none_of(f.operands.begin() + 1, f.operands.end(),
                      [&](Id operand) { return varies_along(editor[operand], f.rank(), {axis}); });
}

bool ensure_commutes_with_mean(Editor& editor, const Node& f) {
  if (f.op == Op::sub_mul)
    return editor.ensure(editor.add(Op::mul, {f.operands[1], f.operands[2]}), Condition::moderate);
  if (f.op == Op::mul) return editor.ensure(f.operands[1], Condition::finite);
  return editor.ensure(f.operands.back(), Condition::moderate) &&
         (f.op != Op::mul_add || editor.ensure(f.operands[1], Condition::finite));
}

}  // namespace tailfuse::rewrite
