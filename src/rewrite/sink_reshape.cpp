// f(reshape(x)) == reshape(f(x)) for a map, a reduction, a pool or a linear layer, where the
// reshape only merges neighbouring axes or adds and drops axes of extent 1. A reshape ends a stage,
// so this lets tails fuse across the ones that PyTorch puts around linear layers and instance
// norms.
#include "rewrite/rules.h"

namespace tailfuse::rewrite {
namespace {

// For each axis of `fine`, the axis of `coarse` that it is merged into.
std::optional<Shape> merged_into(const Sizes& fine, const Sizes& coarse) {
  Shape target;
  for (int axis = 0; axis < length(coarse); ++axis) {
    // Where the formulas show it, nothing is required of the sizes.
    std::size_t end = target.size();
    Size product = 1;
    while (!alike(product, coarse[axis]) && end < fine.size()) product *= fine[end++];
    if (!alike(product, coarse[axis])) {
      for (end = target.size(), product = 1; product < coarse[axis];) product *= fine[end++];
      if (product != coarse[axis]) return std::nullopt;
    }
    target.resize(end, axis);
  }
  target.resize(fine.size(), length(coarse) - 1);
  return target;
}

// An extent of 1 counts as broadcast along a dimension, even where that is 1 too.
bool is_broadcast(const Sizes& own, const Sizes& result) {
  for (int axis = 0; own.size() == result.size() && axis < length(own); ++axis) {
    if (alike(own[axis], 1) && !alike(result[axis], 1)) return true;
  }
  return own != result;
}

// Among the pooled axes the reshape may only add some of extent 1, as PyTorch does to pool in one
// dimension.
std::optional<Id> sink_past_pool(Editor& editor, const Node& node) {
  const Node& view = editor[node.operands[0]];
  if (view.op != Op::reshape || node.attributes.window.empty()) return std::nullopt;
  const Sizes& base = editor[view.operands[0]].shape;
  Attributes at = node.attributes;
  int own = length(base) - 1;
  for (int i = length(at.window) - 1, axis = view.rank() - 1; i >= 0; --i, --axis) {
    if (own >= 1 && base[own] == view.shape[axis]) {
      --own;
      continue;
    }
    if (view.shape[axis] != 1 || at.window[i] != 1) return std::nullopt;
    for (Shape* list : {&at.window, &at.stride, &at.padding, &at.dilation}) {
      if (!list->empty()) list->erase(list->begin() + i);
    }
  }
  if (at.window.empty()) return std::nullopt;
  return editor.reshape(editor.add(node.op, view.operands, at), node.shape);
}

bool varies_by_row(const Node& operand, int rank) {
  return varies_along(operand, rank, axis_range(0, rank - 1));
}

// Whether the value is a linear layer's, through maps that treat all rows alike, for one user
// alone.
bool is_lone_product(const Editor& editor, Id id) {
  const Node& node = editor[id];
  if (!editor.has_one_user(id)) return false;
  if (node.kind() != Kind::map) return node.op == Op::linear;
  const auto by_row = [&](Id operand) { return varies_by_row(editor[operand], node.rank()); };
  if (std::ranges::count_if(node.operands, by_row) != 1) return false;
  const Id rows = *std::ranges::find_if(node.operands, by_row);
  return are_alike(editor[rows].shape, node.shape) && is_lone_product(editor, rows);
}

// Such a value with other axes for its rows. The layer's input is reshaped instead.
Id with_rows_of(Editor& editor, Id id, const Sizes& shape) {
  Node node = editor[id];
  const auto reshaped = [&](Id operand, Sizes like) {
    like.back() = editor[operand].rank() > 0 ? editor[operand].shape.back() : 1;
    return editor.reshape(operand, like);
  };
  if (node.op == Op::linear) node.operands[0] = reshaped(node.operands[0], shape);
  for (Id& operand : node.operands) {
    if (node.op == Op::linear || editor[operand].op == Op::constant) continue;
    operand = varies_by_row(editor[operand], node.rank())
                  ? with_rows_of(editor, operand, shape)
                  : reshaped(operand, Sizes(shape.size(), 1));
  }
  return editor.add({.op = node.op,
                     .operands = std::move(node.operands),
                     .attributes = node.attributes,
                     .origin = node.origin,
                     .has_float_mask = node.has_float_mask,
                     .precision = node.precision});
}

// PyTorch merges attention's heads and its rows in one reshape, and splits the rows again after the
// linear layer.
bool splits_rows(const Editor& editor, const Node& reshape) {
  const Node& product = editor[reshape.operands[0]];
  return product.op == Op::linear && product.rank() == 2 && reshape.rank() > 2 &&
         editor.has_one_user(reshape.operands[0]) &&
         alike(product.shape.back(), reshape.shape.back()) &&
         editor[product.operands[0]].op == Op::reshape;
}

// A picture becomes a row of tokens by a reshape and a transposition, and a picture again by their
// inverses. With the reshape last, it sinks to where the next one undoes it.
std::optional<Id> sink_past_transposition(Editor& editor, const Node& node) {
  const Node& view = editor[node.operands[0]];
  if (view.op != Op::reshape || node.rank() != 3 || node.attributes.axes != last_two_swapped(3))
    return std::nullopt;
  const Id x = view.operands[0];
  const Sizes& fine = editor[x].shape;
  if (length(fine) <= 3 || !alike(fine[0], view.shape[0])) return std::nullopt;
  const bool has_channels_first = alike(fine[1], view.shape[1]);
  if (!has_channels_first && !alike(fine.back(), view.shape[2])) return std::nullopt;
  Shape axes = axis_range(0, length(fine));
  std::rotate(axes.begin() + 1, has_channels_first ? axes.begin() + 2 : axes.end() - 1, axes.end());
  return editor.reshape(editor.permute(x, axes), node.shape);
}

}  // namespace

std::optional<Id> sink_reshape(Editor& editor, const Node& node) {
  if (node.op == Op::reshape) {
    if (splits_rows(editor, node)) return with_rows_of(editor, node.operands[0], node.shape);
    return editor.reshape(node.operands[0], node.shape);  // It may now undo one.
  }
  if (node.op == Op::permute && editor.is_interpreted())
    return sink_past_transposition(editor, node);
  if (node.kind() == Kind::window) return sink_past_pool(editor, node);
  const bool is_map = node.kind() == Kind::map;
  const bool is_linear = node.op == Op::linear;
  const bool is_reduction = node.kind() == Kind::reduce && node.attributes.groups == 1;
  if (!is_map && !is_linear && !is_reduction) return std::nullopt;

  for (int i = 0; i < (is_map ? length(node.operands) : 1); ++i) {
    const Node& view = editor[node.operands[i]];
    if (view.op != Op::reshape || (is_map && is_broadcast(view.shape, node.shape))) continue;
    const Id x = view.operands[0];
    const Sizes& fine = editor[x].shape;
    const std::optional<Shape> target = merged_into(fine, view.shape);
    if (!target || fine.empty()) continue;

    Node moved{.op = node.op,
               .operands = node.operands,
               .attributes = node.attributes,
               .has_float_mask = node.has_float_mask,
               .precision = node.precision};
    if (is_linear) {
      if (fine.back() != view.shape.back()) continue;
      moved.operands[0] = x;
      return editor.reshape(editor.add(moved), node.shape);
    }
    if (editor[editor.graph().view_root(x)].kind() == Kind::source)
      continue;  // Nothing to fuse with.
    moved.attributes.axes.clear();
    for (int axis = 0; axis < length(fine); ++axis) {
      if (contains(node.attributes.axes, (*target)[axis])) moved.attributes.axes.push_back(axis);
    }
    if (is_reduction && moved.attributes.axes.empty()) continue;
    for (Id& operand : moved.operands) {
      const Node& own = editor[operand];
      if (own.op == Op::constant) continue;
      Sizes shape = fine;
      for (int axis = 0; axis < length(fine); ++axis) {
        if (alike(own.shape[(*target)[axis]], 1) ||
            own.shape[(*target)[axis]] != view.shape[(*target)[axis]])
          shape[axis] = 1;
      }
      operand = editor.reshape(operand, shape);
    }
    return editor.reshape(editor.add(moved), node.shape);
  }
  return std::nullopt;
}

// Where a map meets two shapes of the same rows, sinking has left a reshape on one operand. If that
// comes from a linear layer, the layer can take the shape, and with it the tail.
std::optional<Id> hoist_reshape(Editor& editor, const Node& node) {
  for (int i = 0; node.kind() == Kind::map && i < length(node.operands); ++i) {
    const Node& view = editor[node.operands[i]];
    if (view.op != Op::reshape || !editor.has_one_user(node.operands[i]) || view.rank() < 2 ||
        !are_alike(view.shape, node.shape) || !is_lone_product(editor, view.operands[0]) ||
        !alike(view.shape.back(), editor[view.operands[0]].shape.back()))
      continue;
    std::vector<Id> operands = node.operands;
    operands[i] = with_rows_of(editor, view.operands[0], node.shape);
    return editor.with_operands(node, std::move(operands));
  }
  return std::nullopt;
}

}  // namespace tailfuse::rewrite
