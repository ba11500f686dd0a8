// A rotary embedding slices each head in halves and joins them again, which would take several
// passes. As one op it needs no axis for the heads, and so can be the tail of their projection.
#include "rewrite/rules.h"

namespace tailfuse::rewrite {
namespace {

constexpr Index kWholeCells = 16;  // Halves of such lengths swap without moving any lane.

struct Rotary {
  Id x;
  Id cos;
  Id sin;  // Its first half is negated.
};

// The x of which these are the first and the second half, along the last axis.
std::optional<Id> halved(const Editor& editor, Id low, Id high) {
  const Node& a = editor[low];
  const Node& b = editor[high];
  if (a.op != Op::slice || b.op != Op::slice || a.operands != b.operands) return std::nullopt;
  Sizes half = editor[a.operands[0]].shape;
  if (!half.back().is_constant() || half.back() % (2 * kWholeCells) != 0) return std::nullopt;
  half.back() = half.back() / 2;
  Sizes start(half.size(), 0);
  const auto takes = [&](const Node& slice) {
    return are_alike(slice.shape, half) && are_alike(slice.attributes.start, start) &&
           std::ranges::count(slice.attributes.stride, 1) == slice.rank();
  };
  if (!takes(a)) return std::nullopt;
  start.back() = half.back();
  return takes(b) ? std::optional(a.operands[0]) : std::nullopt;
}

bool joins_last_axis(const Node& node) {
  return node.op == Op::concat && node.operands.size() == 2 &&
         node.attributes.axes[0] == node.rank() - 1;
}

bool is_table_for(const Node& table, const Node& x) {
  return table.rank() == x.rank() && alike(table.shape.back(), x.shape.back());
}

// The other factor, if the node is a product with `known`.
std::optional<Id> cofactor(const Editor& editor, Id product, Id known) {
  const Node& node = editor[product];
  if (node.op != Op::mul || !contains(node.operands, known)) return std::nullopt;
  const Id other = node.operands[node.operands[0] == known ? 1 : 0];
  const bool suits =
      is_table_for(editor[other], editor[known]) && are_alike(node.shape, editor[known].shape);
  return suits ? std::optional(other) : std::nullopt;
}

Id side_by_side(Editor& editor, Id low, Id high) {
  return editor.add(Op::concat, {low, high}, {.axes = {editor[low].rank() - 1}});
}

// x * cos + concat(-high, low) * sin
std::optional<Rotary> match_sum(Editor& editor, Id straight, Id crossed) {
  if (editor[crossed].op != Op::mul) return std::nullopt;
  for (const Id swapped : editor[crossed].operands) {
    if (!joins_last_axis(editor[swapped])) continue;
    const Node& negated = editor[editor[swapped].operands[0]];
    const auto x = negated.op == Op::neg
                       ? halved(editor, editor[swapped].operands[1], negated.operands[0])
                       : std::nullopt;
    const auto cos = x ? cofactor(editor, straight, *x) : std::nullopt;
    const auto sin = cofactor(editor, crossed, swapped);
    if (!x || !cos || !sin) continue;
    const int rank = editor[*sin].rank();
    Attributes half{.stride = Shape(rank, 1), .shape = editor[*sin].shape, .start = Sizes(rank, 0)};
    half.shape.back() = negated.shape.back();
    const Id low = editor.add(Op::neg, {editor.add(Op::slice, {*sin}, half)});
    half.start.back() = half.shape.back();
    return Rotary{*x, *cos, side_by_side(editor, low, editor.add(Op::slice, {*sin}, half))};
  }
  return std::nullopt;
}

// concat(low * cos - high * sin, low * sin + high * cos)
std::optional<Rotary> match_join(Editor& editor, const Node& first, const Node& second) {
  if (first.op != Op::sub || second.op != Op::add) return std::nullopt;
  for (const Id low : editor[first.operands[0]].operands) {
    for (const Id high : editor[first.operands[1]].operands) {
      const auto x = halved(editor, low, high);
      const auto cos = cofactor(editor, first.operands[0], low);
      const auto sin = cofactor(editor, first.operands[1], high);
      for (int i = 0; x && cos && sin && i < 2; ++i) {
        if (cofactor(editor, second.operands[i], low) == sin &&
            cofactor(editor, second.operands[1 - i], high) == cos)
          return Rotary{*x, side_by_side(editor, *cos, *cos),
                        side_by_side(editor, editor.add(Op::neg, {*sin}), *sin)};
      }
    }
  }
  return std::nullopt;
}

// It goes before the views that split the heads off.
Id rotate(Editor& editor, const Rotary& rotary) {
  const Node& x = editor[rotary.x];
  if (x.op == Op::permute && x.attributes.axes.back() == x.rank() - 1) {
    Shape inverse = x.attributes.axes;
    for (int axis = 0; axis < x.rank(); ++axis) inverse[x.attributes.axes[axis]] = axis;
    const Rotary before{x.operands[0], editor.permute(rotary.cos, inverse),
                        editor.permute(rotary.sin, inverse)};
    return editor.permute(rotate(editor, before), x.attributes.axes);
  }
  std::vector<Id> operands = {rotary.x, rotary.cos, rotary.sin};
  const auto has_more_heads = [&] {
    const Node& merged = editor[operands[0]];
    const Node& base = editor[x.operands[0]];
    return merged.rank() > 1 && base.rank() > 0 && merged.shape.end()[-2].is_constant() &&
           base.shape.back().is_constant() && merged.shape.back() < base.shape.back() &&
           alike(editor[operands[1]].shape.end()[-2], 1) &&
           alike(editor[operands[2]].shape.end()[-2], 1);
  };
  while (x.op == Op::reshape && has_more_heads()) {
    for (Id& operand : operands) {
      Sizes shape = editor[operand].shape;
      shape.end()[-2] *= shape.back();
      shape.pop_back();
      operand = editor.reshape(operand, shape);
    }
  }
  return editor.reshape(editor.add(Op::rotate, operands), x.shape);
}

}  // namespace

std::optional<Id> fuse_rotary(Editor& editor, const Node& node) {
  std::optional<Rotary> found;
  for (int i = 0; i < 2 && node.op == Op::add && !found; ++i)
    found = match_sum(editor, node.operands[i], node.operands[1 - i]);
  if (joins_last_axis(node))
    found = match_join(editor, editor[node.operands[0]], editor[node.operands[1]]);
  if (!found) return std::nullopt;
  editor.note("the halves of each head turn in one step");
  return rotate(editor, *found);
}

}  // namespace tailfuse::rewrite
