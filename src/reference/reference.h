// The judge: each op's definition, one element at a time, in float64 or in exact integers. It works
// on demand, so a sample of a huge output costs only what that sample depends on.
#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "ir/graph.h"

namespace tailfuse::reference {

double pointwise(Op op, double x, double a = 0, double b = 0);

__extension__ using Long = __int128;  // No op on two 64-bit integers overflows it.
Long pointwise_whole(Op op, Long x, Long a = 0, Long b = 0);
Index narrowed(Long value, Dtype dtype);

Index position_of(const Shape& index, const Shape& shape);
Shape index_of(Index position, const Shape& shape);

class Evaluator {
 public:
  // The graph is one that a front end makes. `inputs` have its shapes and explicit strides.
  // With `rounds`, each op's result and each norm's mean become float32, as they do in PyTorch,
  // and a result of 16 bits is rounded to those. Without, only those of ir::rounded_nodes are.
  Evaluator(const ir::Graph& graph, std::vector<TypedInput> inputs, bool rounds = false);

  // One element of a node, by its row-major position.
  double at(Id id, Index position);
  std::vector<double> all(Id id);
  // The same for a node that is no float. It loses no bit of an integer.
  Index whole(Id id, Index position);

 private:
  struct Remembered {
    Index position = -1;
    double value = 0;
    Index whole = 0;
  };
  struct Element {
    Id node = -1;  // Or none, for a zero.
    Shape index{};
  };
  // The mean and the variance of a norm's elements, or the max and the sum of a softmax.
  struct Statistics {
    double centre = 0;
    double spread = 0;
  };

  double kept(double value) const { return rounds_ ? static_cast<float>(value) : value; }
  Remembered& entry_for(Id id, Index position);
  double compute(Id id, const Shape& index);
  double read(Id id, const Shape& index);
  double read_broadcast(Id id, const Shape& index);
  std::vector<double> gather(Id id, Shape first, const Shape& extents);
  double map(const Node& node, const Shape& index);
  double moved(const Node& node, Shape index);
  double linear(const Node& node, const Shape& index);
  double convolution(const Node& node, const Shape& index);
  double pool(const Node& node, const Shape& index);
  double span_sum(const Node& node, const Shape& index);
  double adaptive_pool(const Node& node, const Shape& index);
  double reduce(const Node& node, const Shape& index);
  double normalise(Id id, const Shape& index);

  // In moves.cpp. The first is for the ops that only pick an element of an operand.
  std::optional<Element> picked(const Node& node, Shape index);
  Shape indexed_by(const Node& node, const Shape& index);
  // The elements of index_put's operands that make up this one, in order.
  std::vector<Element> put_at(Id id, const Shape& index);
  Shape within(Id id, const Shape& index) const;  // Where a broadcast operand has this element.

  // In integers.cpp.
  Index read_whole(Id id, const Shape& index);
  Long compute_whole(Id id, const Shape& index);
  Long map_whole(const Node& node, const Shape& index);
  Long cast_whole(const Node& node, const Shape& index);
  Index arg(const Node& node, const Shape& index);
  // What a reduction or a scan combines: the first index, and the extents.
  std::pair<Shape, Shape> combined_box(const Node& node, const Shape& index) const;

  // In gradients.cpp.
  double weight_gradient(const Node& node, const Shape& index);
  double max_pool_gradient(const Node& node, const Shape& index);

  // In sums.cpp.
  double matmul(const Node& node, const Shape& index);
  double attention(Id id, const Shape& index);
  std::vector<double> attention_weights(const Node& node, const Shape& index);
  double interpolated(const Node& node, Shape index, int axis);

  const ir::Graph& graph_;
  bool rounds_;
  std::vector<bool> rounded_;  // As ir::rounded_nodes.
  std::unordered_map<Id, TypedInput> inputs_;
  std::vector<std::vector<Remembered>> remembered_;  // For each node, by position modulo its size.
  std::vector<std::unordered_map<Index, Statistics>> statistics_;
  std::unordered_map<Id, std::pair<Shape, std::vector<double>>> weights_;  // Of the latest query.
  std::unordered_map<Id, std::map<Shape, std::vector<Element>>> puts_;
};

}  // namespace tailfuse::reference
