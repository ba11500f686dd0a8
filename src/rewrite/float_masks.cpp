// Tiles hold floats alone. So where a bool decides among floats, or becomes one, it is worked out
// as 1.0 and 0.0 in the first place. Comparisons and logic then fuse like any other map.
#include <cmath>

#include "rewrite/rules.h"

namespace tailfuse::rewrite {
namespace {

constexpr int kDeepestMask = 8;
constexpr Index kExactInFloats = 1 << 24;

Size magnitude(const Size& size) { return size >= 0 ? size : 0 - size; }

// On the size of an integer that is made of positions alone, as in a causal mask.
std::optional<Size> bound(const Editor& editor, Id id, int depth) {
  const Node& node = editor[editor.graph().view_root(id)];
  const Attributes& at = node.attributes;
  if (node.op == Op::constant || node.op == Op::full)
    return static_cast<Index>(std::abs(node.op == Op::full ? at.fill : node.value));
  if (node.op == Op::arange) {
    const auto is_modest = [](const Size& x) { return x < kExactInFloats && x > -kExactInFloats; };
    if (!is_modest(at.start[0]) || !is_modest(at.stride[0]) || !is_modest(at.shape[0]))
      return std::nullopt;
    return magnitude(at.start[0]) + at.shape[0] * magnitude(at.stride[0]);
  }
  if ((node.op != Op::add && node.op != Op::sub) || node.dtype != Dtype::int64 || depth == 0)
    return std::nullopt;
  const std::optional<Size> a = bound(editor, node.operands[0], depth - 1);
  const std::optional<Size> b = bound(editor, node.operands[1], depth - 1);
  return a && b ? std::optional(*a + *b) : std::nullopt;
}

bool is_exact_in_floats(const Editor& editor, Id id) {
  if (editor[id].is_float() && editor[id].op != Op::constant) return true;
  if (editor[id].dtype == Dtype::boolean) return true;
  const std::optional<Size> most = bound(editor, id, kDeepestMask);
  return most && *most < kExactInFloats;
}

// Of a bool, or of an integer that floats hold exactly.
Id in_floats(Editor& editor, Id id, int depth) {
  const Node& node = editor[id];
  if (node.is_float()) return id;
  const auto apply = [&](Op op, std::vector<Id> operands) {
    for (Id& operand : operands) operand = in_floats(editor, operand, depth - 1);
    return editor.add({.op = op,
                       .operands = std::move(operands),
                       .has_float_mask = op == Op::where || ir::info(op).has(ir::kCompares)});
  };
  const auto is_exact = [&](Id operand) { return is_exact_in_floats(editor, operand); };
  const auto holds_floats = [&](Id operand) {
    return editor[operand].is_float() && editor[operand].op != Op::constant;
  };
  if (node.op == Op::full) return editor.full(node.shape, node.attributes.fill);
  // A slice may be a small part of its operand.
  if (node.kind() == Kind::view && node.op != Op::slice)
    return editor.with_operands(node, {in_floats(editor, node.operands[0], depth)});
  if (depth > 0 && (node.kind() == Kind::map || node.op == Op::cast) &&
      (std::ranges::any_of(node.operands, holds_floats) ||
       std::ranges::all_of(node.operands, is_exact))) {
    switch (node.op) {
      case Op::bitwise_and:
        return apply(Op::minimum, node.operands);
      case Op::bitwise_or:
        return apply(Op::maximum, node.operands);
      case Op::bitwise_xor:
        return apply(Op::not_equal, node.operands);
      case Op::bitwise_not:
        return apply(Op::equal, {node.operands[0], editor.constant(0)});
      case Op::cast:
        return apply(Op::not_equal, {node.operands[0], editor.constant(0)});
      default:
        return apply(node.op, node.operands);
    }
  }
  return editor.add(Op::cast, {id});
}

}  // namespace

std::optional<Id> float_masks(Editor& editor, const Node& node) {
  if (node.op != Op::where && node.op != Op::cast) return std::nullopt;
  std::vector<Id> operands = node.operands;
  if (editor[operands[0]].dtype != Dtype::boolean) return std::nullopt;
  operands[0] = in_floats(editor, operands[0], kDeepestMask);
  if (node.op == Op::cast) return operands[0];
  return editor.add({.op = Op::where, .operands = std::move(operands), .has_float_mask = true});
}

}  // namespace tailfuse::rewrite
