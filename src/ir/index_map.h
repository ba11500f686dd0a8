// The index arithmetic of one axis of a gather.
#pragma once

#include "ir/graph.h"

namespace tailfuse::ir {

struct IndexMap {
  static constexpr Index kFill = -1;

  Op op = Op::pad;
  Index input = 1;
  Index output = 1;
  Index before = 0;

  // The index of the operand that `out` reads, or kFill.
  Index source(Index out) const {
    if (op == Op::upsample) return out * input / output;
    const Index i = out - before;
    if (i >= 0 && i < input) return i;
    if (op == Op::reflect_pad) return i < 0 ? -i : 2 * (input - 1) - i;
    if (op == Op::replicate_pad) return i < 0 ? 0 : input - 1;
    if (op == Op::circular_pad) return i < 0 ? i + input : i - input;
    return kFill;
  }
};

inline IndexMap index_map(const Graph& graph, const Node& gather, int axis) {
  const Shape& before = gather.attributes.before;
  const int listed = axis - (gather.rank() - length(before));
  const Index input = graph[gather.operands[0]].shape[axis];
  if (input == gather.shape[axis]) return {.input = input, .output = input};
  return {gather.op, input, gather.shape[axis], listed >= 0 ? before[listed] : 0};
}

}  // namespace tailfuse::ir
