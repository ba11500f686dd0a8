// avg_pool(f(x)) == f(avg_pool(x)) along the axes where f is one affine function, if no padding
// counts. An average separates by axis, so the other axes are pooled after.
#include "rewrite/affine.h"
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
  if (node.op != Op::avg_pool) return std::nullopt;
  std::optional<Node> found = affine_map(editor, node.operands[0]);
  if (!found) return std::nullopt;
  Node& f = *found;

  const Attributes& at = node.attributes;
  const int first = node.rank() - length(at.window);
  std::vector<bool> early(at.window.size());
  bool shrinks = false;
  for (int i = 0; i < length(early); ++i) {
    early[i] =
        (at.padding[i] == 0 || !at.count_include_pad) && is_uniform_along(editor, f, first + i);
    shrinks = shrinks || (early[i] && f.shape[first + i] >= 2 * node.shape[first + i]);
  }
  if (!shrinks || !ensure_commutes_with_mean(editor, f)) return std::nullopt;

  editor.note(concat("the pool runs before ", ir::info(f.op).name));
  const Id pooled = pool_along(editor, f.operands[0], at, early, true);
  f.operands[0] = hoist_avg_pool(editor, editor[pooled]).value_or(pooled);
  return pool_along(editor, editor.add(f.op, f.operands), at, early, false);
}

}  // namespace tailfuse::rewrite
