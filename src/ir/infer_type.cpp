// Nothing is promoted: the operands of an op have one type, but for conditions, masks and indices.
#include <cmath>

#include "ir/inference.h"

namespace tailfuse::ir {
namespace {

void check_number(double number, Dtype dtype) {
  const DtypeInfo& type = about(dtype);
  require(is_floating(dtype) ||
              (number == std::trunc(number) && number >= type.least && number <= type.most),
          "a number of type ", dtype, " must be whole and between ", static_cast<Index>(type.least),
          " and ", static_cast<Index>(type.most), ", not ", number);
}

bool takes_type(const OpInfo& op, Dtype dtype) {
  if (is_floating(dtype)) return !op.has(kNoFloats);
  return op.has(dtype == Dtype::boolean ? kBools : kIntegers);
}

// Whether each element of its result is one of an operand's.
template <class Extent>
bool only_moves(const BasicNode<Extent>& node) {
  return node.kind() == Kind::view || node.kind() == Kind::join ||
         (first_indices(node.op) > 0 && !node.attributes.accumulate);
}

}  // namespace

template <class Extent>
void infer_type(const BasicGraph<Extent>& graph, BasicNode<Extent>& node) {
  const OpInfo& op = info(node.op);
  const Dtype named = about(node.attributes.dtype).dtype;
  if (node.op == Op::full) check_number(node.attributes.fill, named);
  node.dtype = node.op == Op::arange ? Dtype::int64 : named;
  if (node.operands.empty() || node.op == Op::attend) return;

  std::optional<Id> first;
  bool mixes_floats = false;
  for (int i = 0; i < length(node.operands); ++i) {
    const Id id = node.operands[i];
    const Dtype own = graph[id].dtype;
    const auto expect = [&](bool holds, const auto&... wanted) {
      if (!holds) fail(graph.name(id), " has type ", own, ", but ", wanted...);
    };
    if (node.op == Op::where && i == 0) {
      require(graph[id].op != Op::constant, "the condition must be a tensor");
      expect(own == Dtype::boolean || node.has_float_mask, "a condition must be bool");
    } else if (node.op == Op::attention && i == 3) {
      expect(own == Dtype::boolean || is_floating(own), "a mask must be bool or a float");
    } else if (first_indices(node.op) > 0 && i >= first_indices(node.op)) {
      expect(own == Dtype::int64 || own == Dtype::int32, "indices must be int64 or int32");
    } else if (graph[id].op != Op::constant) {
      expect(takes_type(op, own), "this op does not take that; cast it first");
      if (!first) first = id;
      if (own == graph[*first].dtype) continue;
      mixes_floats = !node.keeps_type && is_floating(own) && graph[*first].is_float();
      if (!mixes_floats)
        expect(false, graph.name(*first), " has ", graph[*first].dtype, "; cast one of them");
    }
  }
  Dtype common = first && !mixes_floats ? graph[*first].dtype : Dtype::float32;
  if (has_16_bits(common) && !node.keeps_type && !only_moves(node)) common = Dtype::float32;
  if (node.op == Op::to_bfloat16) common = Dtype::bfloat16;
  if (node.op == Op::to_float16) common = Dtype::float16;
  for (const Id id : node.operands) {
    if (graph[id].op == Op::constant) check_number(graph[id].value, common);
  }
  require(!node.attributes.accumulate || common != Dtype::boolean, "bools cannot be accumulated");
  if (node.op == Op::cast) return;
  node.dtype = op.has(kCompares) && !node.has_float_mask        ? Dtype::boolean
               : node.op == Op::argmax || node.op == Op::argmin ? Dtype::int64
                                                                : common;
}

template void infer_type(const BasicGraph<Index>&, Node&);
template void infer_type(const TracedGraph&, TracedNode&);

}  // namespace tailfuse::ir
