// f(broadcast(x)) == broadcast(f(x)) for a map, a cast or a view. Models widen a mask to the shape
// of the scores long before they use it, and this keeps it as small as it is.
#include "rewrite/rules.h"

namespace tailfuse::rewrite {
namespace {

Id narrow(const Editor& editor, Id id) {
  return editor[id].op == Op::broadcast ? editor[id].operands[0] : id;
}

// Of `x`, if the reshape of its broadcast only adds and drops axes of extent 1.
std::optional<Sizes> narrow_shape(const Node& x, const Node& wide, const Node& reshape) {
  Sizes shape(reshape.shape.size(), 1);
  if (alike(element_count(x.shape), 1)) return shape;
  for (int own = 0, axis = 0; axis < reshape.rank(); ++axis) {
    if (alike(reshape.shape[axis], 1)) continue;
    while (own < wide.rank() && alike(wide.shape[own], 1)) ++own;
    if (own == wide.rank() || !alike(wide.shape[own], reshape.shape[axis])) return std::nullopt;
    shape[axis] = x.shape[own++];
  }
  return alike(element_count(shape), element_count(x.shape)) ? std::optional(shape) : std::nullopt;
}

std::optional<Id> sink_past_view(Editor& editor, const Node& node) {
  const Node& wide = editor[node.operands[0]];
  const Id x = narrow(editor, node.operands[0]);
  if (node.op == Op::broadcast) return editor.broadcast(x, node.shape);
  if (wide.op != Op::broadcast) return std::nullopt;
  Attributes at = node.attributes;
  if (node.op == Op::reshape) {
    const std::optional<Sizes> shape = narrow_shape(editor[x], wide, node);
    if (!shape) return std::nullopt;
    return editor.broadcast(editor.reshape(x, *shape), node.shape);
  }
  for (int axis = 0; node.op == Op::slice && axis < node.rank(); ++axis) {
    if (editor[x].shape[axis] != wide.shape[axis])
      std::tie(at.start[axis], at.shape[axis]) = std::pair(0, 1);
  }
  return editor.broadcast(editor.add(node.op, {x}, at), node.shape);
}

// A float that is the same everywhere is a number, where the map keeps another tensor.
void take_numbers(Editor& editor, const Node& map, std::vector<Id>& operands) {
  const auto is_tensor = [&](Id id) { return editor[id].op != Op::constant; };
  for (Id& operand : operands) {
    const Node& root = editor[editor.graph().view_root(operand)];
    const bool keeps_type = map.op == Op::where || std::ranges::count_if(operands, is_tensor) > 1;
    if (root.op == Op::full && root.is_float() && keeps_type)
      operand = editor.constant(root.attributes.fill);
  }
}

}  // namespace

std::optional<Id> sink_broadcast(Editor& editor, const Node& node) {
  if (is_empty(node)) return std::nullopt;
  if (node.kind() == Kind::view) return sink_past_view(editor, node);
  if (node.kind() != Kind::map && node.op != Op::cast) return std::nullopt;
  std::vector<Id> operands = node.operands;
  for (Id& operand : operands) operand = narrow(editor, operand);
  take_numbers(editor, node, operands);
  if (operands == node.operands) return std::nullopt;
  return editor.broadcast(editor.with_operands(node, operands), node.shape);
}

}  // namespace tailfuse::rewrite
