// gather(f(x, c)) == f(gather(x), c) for a map f, where c is the same along the gather's axis. So
// the cross entropy makes only the one log-probability of each row that it needs.
#include "rewrite/rules.h"

namespace tailfuse::rewrite {

std::optional<Id> hoist_gather(Editor& editor, const Node& node) {
  if (node.op != Op::gather || !editor.has_one_user(node.operands[0])) return std::nullopt;
  const Node f = editor[node.operands[0]];
  const Shape& axes = node.attributes.axes;
  const auto is_float32 = [&](Id id) { return editor[id].dtype == Dtype::float32; };
  const auto varies = [&](Id id) { return varies_along(editor[id], f.rank(), axes); };
  if (f.kind() != Kind::map || f.dtype != Dtype::float32 ||
      !std::ranges::all_of(f.operands, is_float32) ||
      std::ranges::count_if(f.operands, varies) != 1)
    return std::nullopt;
  std::vector<Id> operands = f.operands;
  Id& x = *std::ranges::find_if(operands, varies);
  Sizes picked = f.shape;
  picked[axes[0]] = node.shape[axes[0]];
  if (!are_alike(editor[x].shape, f.shape) || !are_alike(picked, node.shape)) return std::nullopt;
  if (!editor.is_forced() && 2 * node.shape[axes[0]] > f.shape[axes[0]]) return std::nullopt;

  editor.note(concat("the gather runs before ", ir::info(f.op).name));
  Node early = node;  // Its name stands in the error for an index out of range.
  early.operands[0] = x;
  const std::optional<Id> earlier = hoist_gather(editor, early);
  x = earlier ? *earlier : editor.add(early);
  return editor.with_operands(f, operands);
}

}  // namespace tailfuse::rewrite
