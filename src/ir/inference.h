// What the files that infer a node's type and shape have in common.
#pragma once

#include <numeric>

#include "ir/graph.h"

namespace tailfuse::ir {

inline constexpr Index kMaxAttribute = Index{1} << 31;

template <class Extent>
void infer_type(const BasicGraph<Extent>& graph, BasicNode<Extent>& node);

// For indexing, scans, masks, matmul and attention.
template <class Extent>
std::vector<Extent> sequence_shape(const BasicGraph<Extent>& graph, BasicNode<Extent>& node);

template <class Extent>
void check_shape(const std::vector<Extent>& shape) {
  require(length(shape) <= kMaxRank, "rank ", shape.size(), " exceeds the limit of ", kMaxRank);
  Index count = 1;
  for (const Extent& extent : shape) {
    require(example(extent) >= 0, "shape ", shape, " has a negative extent");
    count = checked_product(count, std::max<Index>(example(extent), 1));
  }
}

// At any size.
inline bool is_one(Index extent) { return extent == 1; }
inline bool is_one(const Size& extent) { return alike(extent, 1); }

// Each shape makes its checks again, so with sizes these require nothing. Only what decides a
// result's formula does.
template <class Extent>
class Inference {
 public:
  Inference(const BasicGraph<Extent>& graph, BasicNode<Extent>& node)
      : graph_(graph), node_(node), at_(node.attributes) {}

 protected:
  using Extents = std::vector<Extent>;

  // It is looked up only for a message.
  struct Name {
    const BasicGraph<Extent>& graph;
    Id id;
    friend std::ostream& operator<<(std::ostream& out, const Name& name) {
      return out << name.graph.name(name.id);
    }
  };

  const Extents& operand(int i) const { return graph_[node_.operands[i]].shape; }
  Name name(int i) const { return {graph_, node_.operands[i]}; }

  std::optional<Trace::Pause> pause() const {
    if (graph_.trace == nullptr) return std::nullopt;
    return std::optional<Trace::Pause>(std::in_place, *graph_.trace);
  }

  void resolve_axes() {
    const int rank = length(operand(0));
    for (auto each = at_.axes.begin(); each != at_.axes.end(); ++each) {
      const Index axis = *each;
      require(axis >= -rank && axis < rank, "axis ", axis, " is out of range for ", name(0),
              " of shape ", operand(0));
      *each = (axis + rank) % rank;
      require(std::find(at_.axes.begin(), each, *each) == each, "axis ", axis, " is repeated");
    }
  }

  // `shape` is that of operand i, or its leading axes.
  void broadcast_into(Extents& result, int i, const Extents& shape) const {
    if (shape.size() > result.size())
      result.insert(result.begin(), shape.size() - result.size(), 1);
    for (int back = 1; back <= length(shape); ++back) {
      const Extent& extent = result[result.size() - back];
      const Extent& own = shape[shape.size() - back];
      require(is_one(own) || is_one(extent) || own == extent || own == 1 || extent == 1, name(i),
              " of shape ", operand(i), " does not broadcast with ", result);
    }
    for (int back = 1; back <= length(shape); ++back) {
      Extent& extent = result[result.size() - back];
      const Extent& own = shape[shape.size() - back];
      if (!is_one(own) && (is_one(extent) || (own != extent && extent == 1))) extent = own;
    }
  }

  // Of the operands from this one on.
  Extents broadcast_from(int first) const {
    Extents result = operand(first);
    for (int i = first + 1; i < length(node_.operands); ++i) broadcast_into(result, i, operand(i));
    return result;
  }

  Extents reduce() {
    const Extents& x = operand(0);
    if (at_.axes.empty() && at_.groups == 1) {
      at_.axes.resize(x.size());
      std::iota(at_.axes.begin(), at_.axes.end(), 0);
    }
    resolve_axes();
    std::ranges::sort(at_.axes);
    Extents result;
    for (int axis = 0; axis < length(x); ++axis) {
      const bool reduced = contains(at_.axes, axis);
      require(!reduced || x[axis] > 0, "axis ", axis, " of ", name(0), " is empty");
      if (!reduced || at_.keepdim) result.push_back(reduced ? 1 : x[axis]);
    }
    return result;
  }

  const BasicGraph<Extent>& graph_;
  BasicNode<Extent>& node_;
  decltype(BasicNode<Extent>::attributes)& at_;
};

}  // namespace tailfuse::ir
