// Nothing is promoted: the operands of an op have one type, but for conditions, masks and indices.
#include <cmath>

#include "ir/inference.h"

namespace tailfuse::ir {
namespace {

void check_number(double number, Dtype dtype) {
  const DtypeInfo& type = about(dtype);
  require(dtype == Dtype::float32 ||
              (number == std::trunc(number) && number >= type.least && number <= type.most),
          "a number of type ", dtype, " must be whole and between ", static_cast<Index>(type.least),
          " and ", static_cast<Index>(type.most), ", not ", number);
}

bool takes_type(const OpInfo& op, Dtype dtype) {
  if (dtype == Dtype::float32) return !op.has(kNoFloats);
  return op.has(dtype == Dtype::boolean ? kBools : kIntegers);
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
      expect(own == Dtype::boolean || own == Dtype::float32, "a mask must be bool or float32");
    } else if (first_indices(node.op) > 0 && i >= first_indices(node.op)) {
      expect(own == Dtype::int64 || own == Dtype::int32, "indices must be int64 or int32");
    } else if (graph[id].op != Op::constant) {
      expect(takes_type(op, own), "this op does not take that; cast it first");
      if (!first) first = id;
      if (own != graph[*first].dtype)
        expect(false, graph.name(*first), " has ", graph[*first].dtype, "; cast one of them");
    }
  }
  const Dtype common = first ? graph[*first].dtype : Dtype::float32;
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
