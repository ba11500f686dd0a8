// The ops that move elements of any type without changing them.
#include "reference/reference.h"

namespace tailfuse::reference {

Shape Evaluator::within(Id id, const Shape& index) const {
  const Shape& shape = graph_[id].shape;
  Shape own(index.end() - length(shape), index.end());
  for (int axis = 0; axis < length(shape); ++axis) own[axis] %= shape[axis];
  return own;
}

std::optional<Evaluator::Element> Evaluator::picked(const Node& node, Shape index) {
  if (node.operands.empty()) return std::nullopt;
  const Attributes& at = node.attributes;
  Id x = node.operands[0];
  const Shape& shape = graph_[x].shape;
  switch (node.op) {
    case Op::reshape:
      index = index_of(position_of(index, node.shape), shape);
      break;
    case Op::permute: {
      const Shape own = index;
      for (int axis = 0; axis < node.rank(); ++axis) index[at.axes[axis]] = own[axis];
      break;
    }
    case Op::broadcast:
      index = within(x, index);
      break;
    case Op::slice:
      for (int axis = 0; axis < node.rank(); ++axis)
        index[axis] = at.start[axis] + index[axis] * at.stride[axis];
      break;
    case Op::concat: {
      const Index axis = at.axes[0];
      for (int i = 1; index[axis] >= graph_[x].shape[axis]; x = node.operands[i++])
        index[axis] -= graph_[x].shape[axis];
      break;
    }
    case Op::flip:
      for (const Index axis : at.axes) index[axis] = shape[axis] - 1 - index[axis];
      break;
    case Op::roll:
      for (int i = 0; i < length(at.axes); ++i) {
        const Index extent = shape[at.axes[i]];
        index[at.axes[i]] = ((index[at.axes[i]] - at.shift[i]) % extent + extent) % extent;
      }
      break;
    case Op::triu:
    case Op::tril: {
      const Index above = index.back() - index.end()[-2] - at.diagonal[0];
      if (node.op == Op::triu ? above < 0 : above > 0) return Element{};
      break;
    }
    default:
      if (ir::first_indices(node.op) != 1) return std::nullopt;
      index = indexed_by(node, index);
  }
  return Element{x, std::move(index)};
}

Shape Evaluator::indexed_by(const Node& node, const Shape& index) {
  const Shape& shape = graph_[node.operands[0]].shape;
  const int first = ir::first_indices(node.op);
  const int count = length(node.operands) - first;
  const Index axis = node.attributes.axes[0];
  const auto after = index.end() - (length(shape) - axis - count);
  const Shape in_ids = node.op == Op::gather ? index : Shape(index.begin() + axis, after);
  Shape result(index.begin(), index.begin() + axis);
  for (int i = 0; i < count; ++i) {
    const Id ids = node.operands[first + i];
    const Index given = read_whole(ids, within(ids, in_ids));
    const Index extent = shape[axis + i];
    const bool wraps = node.op == Op::index || node.op == Op::index_put;
    require(given >= (wraps ? -extent : 0) && given < extent, ir::info(node.op).name, ": index ",
            given, " is out of range");
    result.push_back(given < 0 ? given + extent : given);
  }
  result.insert(result.end(), after, index.end());
  return result;
}

std::vector<Evaluator::Element> Evaluator::put_at(Id id, const Shape& index) {
  const Node& node = graph_[id];
  if (!puts_.contains(id)) {
    Shape ids;
    for (auto each = node.operands.begin() + 2; each != node.operands.end(); ++each) {
      const Shape& own = graph_[*each].shape;
      ids.insert(ids.begin(), std::max(length(own) - length(ids), 0), 1);
      std::transform(own.rbegin(), own.rend(), ids.rbegin(), ids.rbegin(),
                     [](Index a, Index b) { return a == 1 ? b : a; });
    }
    Shape written = node.shape;
    const auto axis = written.begin() + node.attributes.axes[0];
    written.insert(written.erase(axis, axis + length(node.operands) - 2), ids.begin(), ids.end());
    std::map<Shape, std::vector<Element>> all;
    for (Index position = 0; position < element_count(written); ++position) {
      const Shape from = index_of(position, written);
      all[indexed_by(node, from)].push_back({node.operands[1], within(node.operands[1], from)});
    }
    puts_[id] = std::move(all);
  }
  std::vector<Element> terms = puts_[id][index];
  terms.insert(terms.begin(), {node.operands[0], index});
  return node.attributes.accumulate ? terms : std::vector{terms.back()};
}

}  // namespace tailfuse::reference
