// Spells the ops that came with format 3 in fewer and simpler ones. Attention becomes what a model
// would write for it, so that one rule fuses both.
#include <cmath>

#include "rewrite/rules.h"

namespace tailfuse::rewrite {
namespace {

Id slice_along(Editor& editor, Id x, Index axis, const Size& start, const Size& count,
               Index step = 1) {
  const int rank = editor[x].rank();
  Attributes at{.stride = Shape(rank, 1), .shape = editor[x].shape, .start = Sizes(rank, 0)};
  std::tie(at.start[axis], at.shape[axis], at.stride[axis]) = std::tie(start, count, step);
  return editor.add(Op::slice, {x}, at);
}

Id flip_or_roll(Editor& editor, const Node& node) {
  Id x = node.operands[0];
  for (int i = 0; i < length(node.attributes.axes) && !is_empty(node); ++i) {
    const Index axis = node.attributes.axes[i];
    const Size& extent = node.shape[axis];
    if (node.op == Op::flip) {
      x = slice_along(editor, x, axis, extent - 1, extent, -1);
    } else if (const Size moved = node.attributes.shift[i] % extent; moved != 0) {
      x = editor.add(Op::concat,
                     {slice_along(editor, x, axis, extent - moved, moved),
                      slice_along(editor, x, axis, 0, extent - moved)},
                     {.axes = {axis}});
    }
  }
  return x;
}

// x where column - row compares so with the diagonal, and elsewhere `fill`.
Id triangle(Editor& editor, Id x, Op comparison, const Size& diagonal, double fill) {
  const Size rows = editor[x].shape.end()[-2];
  const Id row = editor.add(Op::arange, {}, {.stride = {1}, .shape = {rows}, .start = {diagonal}});
  const Id column =
      editor.add(Op::arange, {}, {.stride = {1}, .shape = {editor[x].shape.back()}, .start = {0}});
  const Id stays = editor.add(comparison, {column, editor.reshape(row, {rows, 1})});
  return editor.add(Op::where, {stays, x, editor.constant(fill)});
}

// Each head of k or v, as often as there are heads of q that share it.
Id repeat_heads(Editor& editor, Id id, const Node& q) {
  const int axis = q.rank() - 3;
  Sizes shape = editor[id].shape;
  if (axis < 0 || shape[axis] == q.shape[axis] || shape[axis] == 1) return id;
  Sizes split = {element_count(Sizes(shape.begin(), shape.end() - 2)), 1, shape[axis + 1],
                 shape.back()};
  id = editor.reshape(id, split);
  split[1] = q.shape[axis] / shape[axis];
  shape[axis] = q.shape[axis];
  return editor.reshape(editor.broadcast(id, split), shape);
}

Id attention(Editor& editor, const Node& node) {
  const Attributes& at = node.attributes;
  const Node& q = editor[node.operands[0]];
  if (is_empty(node) || is_empty(editor[node.operands[1]])) return editor.full(node.shape, 0);
  const Id k =
      editor.permute(repeat_heads(editor, node.operands[1], q), last_two_swapped(q.rank()));
  const double scale =
      at.scale.empty() ? 1 / std::sqrt(static_cast<double>(q.shape.back().fixed())) : at.scale[0];
  Id scores = editor.add(
      {.op = Op::matmul, .operands = {node.operands[0], k}, .precision = node.precision});
  scores = editor.add(Op::mul, {scores, editor.constant(scale)});
  if (node.operands.size() > 3) {
    Id mask = node.operands[3];
    if (!editor[mask].is_float())
      mask = editor.add(Op::where, {mask, editor.constant(0), editor.constant(-HUGE_VAL)});
    scores = editor.add(Op::add, {scores, mask});
  }
  if (at.causal) scores = triangle(editor, scores, Op::less_equal, at.diagonal[0], -HUGE_VAL);
  // PyTorch may keep the weights in float32, so this product does too.
  return editor.add(Op::matmul, {editor.add(Op::safe_softmax, {scores}, {.axes = {-1}}),
                                 repeat_heads(editor, node.operands[2], q)});
}

bool is_number(const Node& node, double value) {
  return node.op == Op::constant && node.value == value;
}

// where(max(s) == -inf, 0, softmax(s)), as PyTorch spells it inside attention.
std::optional<Id> find_safe_softmax(Editor& editor, const Node& choice) {
  const Node& test = editor[choice.operands[0]];
  const Node& softmax = editor[choice.operands[2]];
  if (test.op != Op::equal || softmax.op != Op::softmax ||
      !is_number(editor[choice.operands[1]], 0) || !is_number(editor[test.operands[1]], -HUGE_VAL))
    return std::nullopt;
  const Node& largest = editor[test.operands[0]];
  if (largest.op != Op::max || largest.operands != softmax.operands ||
      !largest.attributes.keepdim || largest.attributes.axes != softmax.attributes.axes)
    return std::nullopt;
  return editor.add(Op::safe_softmax, softmax.operands, softmax.attributes);
}

// The last axis comes first, as it is the slowest for each result, and is mostly made longer.
Id interpolation(Editor& editor, const Node& node) {
  const Attributes& at = node.attributes;
  const bool is_linear = node.op == Op::upsample_linear;
  Id x = node.operands[0];
  for (int i = length(at.shape) - 1, axis = node.rank() - 1; i >= 0; --i, --axis) {
    Attributes own{.window = {is_linear ? 2 : 4},
                   .axes = {axis},
                   .shape = {at.shape[i]},
                   .align_corners = at.align_corners};
    if (!at.scale.empty()) own.scale = {at.scale[i]};
    if (editor[x].shape[axis] == at.shape[i] && (is_linear || at.scale.empty() || at.scale[i] == 1))
      continue;
    x = editor.add(Op::interpolate, {x}, own);
  }
  return x;
}

Id axis_by_axis(Editor& editor, const Node& node) {
  Id x = node.operands[0];
  // Any byte but 0 is true, and none is more so than another.
  if (editor[x].dtype == Dtype::boolean && node.dtype != Dtype::boolean)
    x = editor.add(Op::cast, {x}, {.dtype = Dtype::uint8});
  for (auto axis = node.attributes.axes.rbegin(); axis != node.attributes.axes.rend(); ++axis)
    x = editor.add(node.op, {x}, {.axes = {*axis}, .keepdim = true});
  return editor.reshape(x, node.shape);
}

}  // namespace

std::optional<Id> spell_out(Editor& editor, const Node& node) {
  const Attributes& at = node.attributes;
  switch (node.op) {
    case Op::flip:
    case Op::roll:
      return flip_or_roll(editor, node);
    case Op::triu:
    case Op::tril:
      return triangle(editor, node.operands[0],
                      node.op == Op::triu ? Op::greater_equal : Op::less_equal, at.diagonal[0], 0);
    case Op::attention:
      return attention(editor, node);
    case Op::upsample_linear:
    case Op::upsample_cubic:
      return interpolation(editor, node);
    case Op::where:
      return find_safe_softmax(editor, node);
    case Op::full:
      return editor.full(node.shape, at.fill, at.dtype);
    case Op::copy:
    case Op::cast:
      if (node.dtype != editor[node.operands[0]].dtype) return std::nullopt;
      return node.operands[0];
    case Op::index_put:
      if (std::ranges::none_of(node.operands, [&](Id id) { return is_empty(editor[id]); }))
        return std::nullopt;
      return node.operands[0];
    default:
      if (!ir::info(node.op).takes("keepdim") || (node.is_float() && node.op != Op::prod))
        return std::nullopt;
      return axis_by_axis(editor, node);
  }
}

}  // namespace tailfuse::rewrite
