// Spells every op with the primitives: map, reduce and window. It comes after spell_out.
#include <cfloat>
#include <cmath>

#include "rewrite/rules.h"

namespace tailfuse::rewrite {
namespace {

Id lower_map(Editor& editor, Node node) {
  const Node& last = editor[node.operands.back()];
  const bool scales = (node.op == Op::mul || node.op == Op::div) && last.op == Op::constant;
  if (node.op == Op::copy || (scales && last.value == 1)) return node.operands[0];
  const Sizes shape = node.shape;
  for (Id& operand : node.operands) operand = editor.with_rank(operand, std::max(node.rank(), 1));
  return editor.reshape(editor.add(node), shape);
}

// Rows this short fit any tile, so their sums of exp need not be mergeable, and a softmax can keep
// the terms.
constexpr Index kShortRow = 256;
constexpr Index kShortLastAxis = 1 << 15;  // On the CPU.

Id lower_short_rows(Editor& editor, Op op, Id x, Id largest) {
  const Id centre =
      op != Op::logsumexp
          ? largest
          : editor.add(Op::clamp, {largest, editor.constant(-FLT_MAX), editor.constant(FLT_MAX)});
  const Id shifted = editor.add(Op::sub, {x, centre});
  const Id terms = editor.add(Op::exp, {shifted});
  const Id total = editor.add(Op::sum, {terms}, editor[largest].attributes);
  if (op == Op::softmax)
    return editor.add(Op::mul, {terms, editor.add(Op::div, {editor.constant(1), total})});
  const Id logarithm = editor.add(Op::log, {total});
  return op == Op::logsumexp ? editor.add(Op::add, {logarithm, centre})
                             : editor.add(Op::sub, {shifted, logarithm});
}

Id lower_reduction(Editor& editor, const Node& node) {
  const Id x = editor.with_rank(node.operands[0], 1);
  const Attributes over{.axes = node.attributes.axes.empty() ? Shape{0} : node.attributes.axes,
                        .keepdim = true};
  if (node.kind() == Kind::reduce) return editor.add(node.op, {x}, over);
  if (node.op == Op::variance) {
    return editor.add(Op::centred_variance, {x, editor.add(Op::mean, {x}, over)}, over);
  }
  const Id largest = editor.add(Op::max, {x}, over);
  const bool has_room =
      editor.is_interpreted() && node.op == Op::softmax && over.axes == Shape{editor[x].rank() - 1};
  Size row = 1;
  for (const Index axis : over.axes) row *= editor[x].shape[axis];
  if (row <= (has_room ? kShortLastAxis : kShortRow))
    return lower_short_rows(editor, node.op, x, largest);
  Id total = editor.add(Op::centred_sum_exp, {x, largest}, over);
  if (node.op == Op::logsumexp) return editor.add(Op::add, {editor.add(Op::log, {total}), largest});

  // An infinite maximum makes the whole row NaN, as in PyTorch: largest - largest sees to that.
  total = editor.add(Op::add, {total, editor.add(Op::sub, {largest, largest})});
  const Id shifted = editor.add(Op::sub, {x, largest});
  if (node.op == Op::log_softmax)
    return editor.add(Op::sub, {shifted, editor.add(Op::log, {total})});
  const Id scale = editor.add(Op::div, {editor.constant(1), total});
  return editor.add(Op::mul, {editor.add(Op::exp, {shifted}), scale});
}

Id lower_safe_softmax(Editor& editor, Node node) {
  const Id largest =
      editor.add(Op::max, node.operands, {.axes = node.attributes.axes, .keepdim = true});
  const Id is_masked = editor.add(
      {.op = Op::equal, .operands = {largest, editor.constant(-HUGE_VAL)}, .has_float_mask = true});
  node.op = Op::softmax;
  return editor.add({.op = Op::where,
                     .operands = {is_masked, editor.constant(0), lower_reduction(editor, node)},
                     .has_float_mask = true});
}

// What stays a matmul has operands with all the leading axes of its result.
Id lower_matmul(Editor& editor, const Node& node) {
  Id a = editor.with_rank(node.operands[0], 2);
  Id b = node.operands[1];
  const Size depth = editor[a].shape.back();
  if (depth == 0 || is_empty(node)) return editor.full(node.shape, 0);
  if (editor[b].rank() == 1) b = editor.reshape(b, {depth, 1});
  const Sizes matrix(editor[b].shape.end() - 2, editor[b].shape.end());
  const Sizes shape = editor[editor.add(Op::matmul, {a, b})].shape;
  const Id narrow = editor[b].op == Op::broadcast ? editor[b].operands[0] : b;
  if (are_alike(std::span(editor[narrow].shape).last(2), matrix) &&
      !varies_along(editor[narrow], length(shape), axis_range(0, length(shape) - 2))) {
    const Id w = editor.permute(editor.reshape(narrow, matrix), {1, 0});
    return editor.reshape(
        editor.broadcast(
            editor.add({.op = Op::linear, .operands = {a, w}, .precision = node.precision}), shape),
        node.shape);
  }
  for (Id* operand : {&a, &b}) {
    Sizes own = shape;
    std::ranges::copy(std::span(editor[*operand].shape).last(2), own.end() - 2);
    *operand = editor.broadcast(*operand, own);
  }
  return editor.reshape(editor.with_operands(node, {a, b}), node.shape);
}

Id lower_norm(Editor& editor, const Node& node) {
  const Id x = node.operands[0];
  const Attributes over = normalised_elements(node);
  const Id mean = editor.add(Op::mean, {x}, over);
  if (node.op == Op::group_mean) return mean;
  const Id variance = editor.add(Op::centred_variance, {x, mean}, over);
  if (node.op == Op::group_variance) return variance;
  const Id padded = editor.add(Op::add, {variance, editor.constant(node.attributes.eps)});
  std::vector<Id> operands = {editor.add(Op::sub_mul, {x, mean, editor.add(Op::rsqrt, {padded})})};

  Sizes affine(node.rank(), 1);
  for (const Index axis : node.op == Op::layer_norm ? over.axes : Shape{1})
    affine[axis] = node.shape[axis];
  for (int i = 1; i < length(node.operands); ++i)
    operands.push_back(editor.reshape(node.operands[i], affine));
  if (operands.size() == 1) return operands[0];
  return editor.add(operands.size() == 2 ? Op::mul : Op::mul_add, operands);
}

}  // namespace

Attributes normalised_elements(const Node& norm) {
  Attributes over{.axes = norm.attributes.axes, .keepdim = true};
  if (norm.op == Op::layer_norm) return over;
  over.axes = axis_range(2, norm.rank());
  if (norm.op == Op::batch_norm) over.axes.insert(over.axes.begin(), 0);
  if (ir::info(norm.op).takes("groups")) {
    over.groups = norm.attributes.groups;
    if (over.groups == 1) over.axes.insert(over.axes.begin(), 1);
  }
  return over;
}

std::optional<Id> lower(Editor& editor, const Node& node) {
  // A softmax or a norm of nothing has no statistics. A join or a product may still take it.
  if (node.kind() == Kind::composite && !ir::info(node.op).takes("keepdim") && is_empty(node))
    return node.operands[0];
  switch (node.op) {
    case Op::layer_norm:
    case Op::group_norm:
    case Op::instance_norm:
    case Op::batch_norm:
    case Op::group_mean:
    case Op::group_variance:
      return lower_norm(editor, node);
    case Op::safe_softmax:
      return lower_safe_softmax(editor, node);
    case Op::matmul:
      return lower_matmul(editor, node);
    case Op::reshape:
      return editor.reshape(node.operands[0], node.shape);
    case Op::concat: {
      std::vector<Id> parts = node.operands;
      std::erase_if(parts, [&](Id part) { return is_empty(editor[part]); });
      if (parts.empty()) return std::nullopt;
      return parts.size() == 1 ? parts[0] : editor.add(Op::concat, parts, node.attributes);
    }
    case Op::slice:
      if (node.shape != editor[node.operands[0]].shape ||
          !std::ranges::all_of(node.attributes.start, [](const Size& first) { return first == 0; }))
        return std::nullopt;
      return node.operands[0];
    case Op::adaptive_avg_pool:
    case Op::adaptive_max_pool:
      // A global pool is a reduction, which can be staged where a window cannot.
      if (element_count(node.attributes.shape) != 1) return std::nullopt;
      return editor.add(
          node.op == Op::adaptive_avg_pool ? Op::mean : Op::max, node.operands,
          {.axes = axis_range(node.rank() - length(node.attributes.shape), node.rank()),
           .keepdim = true});
    default:
      break;
  }
  if (node.kind() == Kind::map) return lower_map(editor, node);
  if (node.kind() == Kind::gather && node.shape == editor[node.operands[0]].shape)
    return node.operands[0];
  if (!node.is_float() || (node.kind() != Kind::reduce && node.kind() != Kind::composite))
    return std::nullopt;
  return editor.reshape(lower_reduction(editor, node), node.shape);
}

}  // namespace tailfuse::rewrite
