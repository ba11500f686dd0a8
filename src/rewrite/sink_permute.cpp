// f(permute(x)) == permute(f(x)) for a map or a reduction. A permute ends a stage, so this lets
// tails fuse across the ones around a norm or a linear layer over an image's channels.
#include "rewrite/rules.h"

namespace tailfuse::rewrite {
std::optional<Id> sink_permute(Editor& editor, const Node& node) {
  if (node.op == Op::permute) return editor.permute(node.operands[0], node.attributes.axes);
  const bool is_map = node.kind() == Kind::map;
  if (!is_map && (node.kind() != Kind::reduce || node.attributes.groups > 1)) return std::nullopt;
  for (int i = 0; i < (is_map ? length(node.operands) : 1); ++i) {
    const Node& view = editor[node.operands[i]];
    if (view.op != Op::permute || (is_map && view.shape != node.shape)) continue;
    const Id x = view.operands[0];
    // It can join the stage of x only if its other large operands are ready by then.
    const auto is_ready = [&](Id id) {
      return editor[id].shape != view.shape || editor.graph().view_root(id) <= x;
    };
    if (editor[x].kind() == Kind::source || editor[x].kind() == Kind::view ||
        editor[x].kind() == Kind::join || !std::ranges::all_of(node.operands, is_ready))
      continue;

    const Shape& axes = view.attributes.axes;
    Shape inverse(axes.size());
    for (int axis = 0; axis < length(axes); ++axis) inverse[axes[axis]] = axis;
    Node moved{.op = node.op,
               .operands = node.operands,
               .attributes = node.attributes,
               .has_float_mask = node.has_float_mask};
    for (Id& operand : moved.operands) operand = editor.permute(operand, inverse);
    for (Index& axis : moved.attributes.axes) axis = axes[axis];
    std::ranges::sort(moved.attributes.axes);
    return editor.permute(editor.add(moved), axes);
  }
  return std::nullopt;
}

}  // namespace tailfuse::rewrite
