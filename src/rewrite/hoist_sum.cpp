// mean(f(x)) == f(mean(x)) along the axes where f is one affine function, and so for a sum where f
// only scales. The other axes are reduced after. A norm that is only averaged is then never
// applied.
#include "rewrite/affine.h"
#include "rewrite/rules.h"

namespace tailfuse::rewrite {

std::optional<Id> hoist_sum(Editor& editor, const Node& node) {
  if ((node.op != Op::sum && node.op != Op::mean) || node.attributes.groups > 1)
    return std::nullopt;
  std::optional<Node> f = affine_map(editor, node.operands[0]);
  if (!f || (node.op == Op::sum && f->op != Op::mul)) return std::nullopt;
  // A later scale would magnify what the mean loses to an addend. A norm states its scale.
  if (f->op == Op::add || f->op == Op::sub) return std::nullopt;

  Attributes early{.keepdim = true};
  Attributes late{.keepdim = true};
  for (const Index axis : node.attributes.axes) {
    if (f->shape[axis] == 1) continue;
    (is_uniform_along(editor, *f, static_cast<int>(axis)) ? early : late).axes.push_back(axis);
  }
  if (early.axes.empty() || !ensure_commutes_with_mean(editor, *f)) return std::nullopt;

  editor.note(concat("the ", ir::info(node.op).name, " is taken before ", ir::info(f->op).name));
  const Id reduced = editor.add(node.op, {f->operands[0]}, early);
  f->operands[0] = hoist_sum(editor, editor[reduced]).value_or(reduced);
  const Id result = editor.add(f->op, f->operands);
  return late.axes.empty() ? result : editor.add(node.op, {result}, late);
}

}  // namespace tailfuse::rewrite
