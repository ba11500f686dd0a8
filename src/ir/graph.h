// The graph IR: nodes in topological order, each one tensor of a known type and shape. A graph with
// dimensions has those shapes at one size of each, and formulas that give it at any others.
#pragma once

#include <bitset>
#include <memory>
#include <string>
#include <unordered_set>
#include <vector>

#include "ir/attributes.h"
#include "ir/dtype.h"
#include "ir/scoring.h"

namespace tailfuse::ir {

using Id = int;

// How benchmarks draw a source's values: "uniform" in [a, b), "normal" with mean a and deviation b,
// or "bernoulli": b with probability a, and otherwise 0.
struct Draw {
  std::string distribution{};
  double a = 0;
  double b = 0;
};

// What a contraction has lost by taking in a sum, a pool or an upsampling.
struct Folding {
  double growth = 0;    // Its error over that of a plain one with its operands. 0 if it is plain.
  bool gentle = false;  // Its error is no larger than that of the ops that it stands for.
  Dtype precision =
      Dtype::float32;  // Theirs. It has that tolerance, but its operands have more bits.
};

// An entry of an attribute that follows the dimensions.
struct Entry {
  Shape Attributes::* list = nullptr;  // Null stands for `groups`.
  int index = 0;
  Formula formula{};
};

// Extent is Index or Size.
template <class Extent>
struct BasicNode {
  Op op = Op::input;
  std::vector<Id> operands{};
  // Graph::add spells out every list and makes axes non-negative. On a primitive reduction,
  // `groups` > 1 also combines each group of axis 1, and every channel gets its group's result.
  std::conditional_t<std::is_same_v<Extent, Size>, TracedAttributes, Attributes> attributes{};
  double value = 0;  // Of a constant.
  std::string name{};
  Draw draw{};
  std::vector<Extent> shape{};
  Index offset = -1;  // Of a stored param: where in the graph's weights file it starts, in bytes.
  Folding folding{};
  Id origin = -1;  // The node of the user's graph that it stands for, or is a part of.
  std::vector<Entry> formulas{};      // Sizes carry their own.
  std::bitset<kMaxRank> open_axes{};  // After rewriting, those whose extents follow dimensions.
  Dtype dtype = Dtype::float32;
  // Tiles hold floats alone. So rewrites let a comparison give 1.0 or 0.0, and `where` take that.
  bool has_float_mask = false;
  Scoring scoring{};
  // In a user's graph an op's floats have one type, and so has its result. Rewritten ops read
  // floats of any type, and compute in float32.
  bool keeps_type = false;
  // Of a rewritten contraction, or attention: the type to which its first two operands may be
  // rounded, and whose tolerance it has.
  Dtype precision = Dtype::float32;
  bool must_round = false;  // It stands for a cast of its weights too.

  bool is_float() const { return is_floating(dtype); }
  // Whether it is worked out from operands or attributes, or shows another node.
  bool is_op() const { return kind() != Kind::source && kind() != Kind::constant; }
  Kind kind() const { return info(op).kind; }
  int rank() const { return length(shape); }
};

using Node = BasicNode<Index>;
using TracedNode = BasicNode<Size>;

// Sets the attributes that follow dimensions. The node's shape must then be inferred again.
void apply_formulas(Node& node, const Shape& sizes);

struct Dimensions {
  std::vector<std::string> names{};
  Shape sizes{};
  std::vector<Requirement> requirements{};

  bool empty() const { return names.empty(); }
  // The first that other sizes do not meet, or null.
  const Requirement* unmet_by(const Shape& others) const;
};

// Each node's users in ascending order, once for each use.
class Users {
 public:
  std::span<const Id> operator[](Id id) const {
    return std::span(all_).subspan(starts_[id], starts_[id + 1] - starts_[id]);
  }

 private:
  template <class Extent>
  friend class BasicGraph;
  std::vector<int> starts_;
  std::vector<Id> all_;
};

template <class Extent>
class BasicGraph {
 public:
  using Node = BasicNode<Extent>;

  // Checks the node and infers its shape.
  Id add(Node node);
  // The same for a node from outside: also checks its name, its attributes and the limits.
  Id add_checked(Node node);
  // For a node of another graph, whose operands have the same shapes here.
  Id add_inferred(Node node) { return append(std::make_shared<Node>(std::move(node))); }
  // The same for one whose operands also have the same ids. It costs no copy.
  Id add_from(const BasicGraph& other, Id id);
  void add_output(Id id);
  void replace_output(int position, Id id) { outputs_[position] = id; }
  // Names the file beside the graph's own that holds its stored params. "" stands for none.
  void set_weights_file(std::string name);
  void store_at(Id param, Index offset);
  void rename(Id id, const std::string& name);

  const Node& operator[](Id id) const { return *nodes_[id]; }
  // Gives a node the operands that it has in another graph. This one is then good only for
  // `add_from`.
  void renumber_operands(Id id, const std::vector<Id>& moved) {
    if (std::ranges::all_of(nodes_[id]->operands, [&](Id each) { return moved[each] == each; }))
      return;
    for (Id& operand : own(id).operands) operand = moved[operand];
  }
  Id size() const { return length(nodes_); }
  const std::vector<Id>& sources() const { return sources_; }
  const std::vector<Id>& outputs() const { return outputs_; }
  const std::string& weights_file() const { return weights_file_; }

  // The node's own name, or a made-up one that no other node has.
  std::string name(Id id) const;
  Users users() const;
  // The first node at or above `id` that is no view.
  Id view_root(Id id) const;
  void check_id(Id id) const;

  Trace* trace = nullptr;  // Of its sizes, if any follow dimensions.

 protected:
  void infer_shape(Node& node) const;

  // To be changed, as this graph's own.
  Node& own(Id id) {
    if (nodes_[id].use_count() > 1) nodes_[id] = std::make_shared<Node>(*nodes_[id]);
    return *nodes_[id];
  }

  // Copies of a graph share its nodes, and a node stays where it is while others are added.
  std::vector<std::shared_ptr<Node>> nodes_;

 private:
  using Names = std::unordered_set<std::string>;

  Id append(std::shared_ptr<Node> node, bool may_add_name = true);
  bool has_name(const std::string& name) const { return names_ && names_->contains(name); }
  void add_name(const std::string& name);
  void check_new_name(const std::string& name) const;

  std::vector<Id> sources_;
  std::vector<Id> outputs_;
  std::shared_ptr<Names> names_;
  std::string weights_file_;
};

using TracedGraph = BasicGraph<Size>;

class Graph : public BasicGraph<Index> {
 public:
  // The same graph at other sizes, which must meet its requirements. It throws if an op refuses
  // them.
  Graph at(const Shape& sizes) const;
  // The same in place. If it throws, the shapes are void, but the formulas still hold.
  void resize(const Shape& sizes);
  // Its shapes stay as they are.
  void drop_dimensions();
  Id port_named(const std::string& wanted) const;  // A source or an output.

  Dimensions dimensions;
};

template <class Extent>
bool uses_16_bits(const BasicGraph<Extent>& graph) {
  for (Id id = 0; id < graph.size(); ++id) {
    if (has_16_bits(graph[id].dtype)) return true;
  }
  return false;
}

// Of a contraction or of attention, a multiply-add counting as two. A transposed convolution counts
// input positions times taps, as KernelBench does.
double flops(const Graph& graph, const Node& node);

// The axis of a contraction's result that holds its output channels.
template <class Extent>
int channel_axis(const BasicNode<Extent>& product) {
  return product.op == Op::linear || product.op == Op::matmul ? product.rank() - 1 : 1;
}

// Whether it is a contraction whose second operand serves all samples.
template <class Extent>
bool has_weights(const BasicNode<Extent>& node) {
  return node.kind() == Kind::contraction && node.op != Op::matmul;
}

// The weights that each output channel of a contraction has.
inline double terms_per_output(const Graph& graph, const Node& product) {
  if (product.op == Op::matmul) return static_cast<double>(graph[product.operands[0]].shape.back());
  return static_cast<double>(element_count(graph[product.operands[1]].shape)) /
         static_cast<double>(product.shape[channel_axis(product)]);
}

// The same graph, at its present sizes, with `batch` as the leading extent of each input that has
// the first one's.
Graph with_batch(const Graph& graph, Index batch);

// Checks `node` against its operands, spells out its attributes and sets its type and shape.
template <class Extent>
void infer(const BasicGraph<Extent>& graph, BasicNode<Extent>& node);

}  // namespace tailfuse::ir

namespace tailfuse {
using ir::Id, ir::Kind, ir::Node, ir::Op;
}
