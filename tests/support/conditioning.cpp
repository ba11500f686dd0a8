#include "support/conditioning.h"

#include <cmath>

#include "reference/reference.h"

namespace tailfuse::testing {
namespace {

// Whether it only picks among its operands' values, or gives whole numbers.
bool rounds_nothing(const Node& node) {
  const std::vector<Op> ops = {Op::copy, Op::neg,  Op::abs,   Op::relu, Op::minimum, Op::maximum,
                               Op::max,  Op::min,  Op::where, Op::cast, Op::full,    Op::max_pool,
                               Op::triu, Op::tril, Op::flip,  Op::roll, Op::clamp};
  return !node.is_op() || node.kind() == Kind::view || node.kind() == Kind::join ||
         node.kind() == Kind::gather || std::ranges::count(ops, node.op) > 0 ||
         (ir::first_indices(node.op) > 0 && !node.attributes.accumulate);
}

// Pairs of nodes, added to a copy of the graph, that are equal unless a value is near a step.
class StepProbes {
 public:
  explicit StepProbes(const ir::Graph& graph) : graph_(graph), is_exact_(graph.size()) {
    for (Id id = 0; id < graph.size(); ++id) {
      const Node& node = graph[id];
      const bool jumps = ir::info(node.op).has(ir::kJumps);
      const auto is_exact = [&](Id operand) { return static_cast<bool>(is_exact_[operand]); };
      is_exact_[id] = !node.is_float() || (jumps && !is_rest(node)) ||
                      (rounds_nothing(node) && std::ranges::all_of(node.operands, is_exact));
      for (int i = 0; (jumps || !node.is_float()) && i < length(node.operands); ++i) {
        if (!is_exact(node.operands[i])) add_probes(id, i);
      }
    }
  }

  bool differ(const Arrays& inputs) const {
    reference::Evaluator evaluator(graph_, views(inputs));
    for (const auto& [a, b] : pairs_) {
      // A remainder follows its operand between the steps.
      const double most = is_rest(graph_[a]) ? 50 : 0;
      for (Index i = 0; i < element_count(graph_[a].shape); ++i) {
        if (error_ratio(evaluator.at(a, i), evaluator.at(b, i)) > most) return true;
      }
    }
    return false;
  }

 private:
  static bool is_rest(const Node& node) { return node.op == Op::remainder || node.op == Op::fmod; }

  Id add(Op op, std::vector<Id> operands, Attributes attributes = {}) {
    return graph_.add(
        {.op = op, .operands = std::move(operands), .attributes = std::move(attributes)});
  }
  Id number(double value) { return graph_.add({.op = Op::constant, .value = value}); }

  Id moved(Id x, double tolerances) {
    const Id size = add(Op::minimum, {add(Op::abs, {x}), number(1e30)});
    return add(Op::add,
               {x, add(Op::mul, {add(Op::add, {size, number(1)}), number(1e-4 * tolerances)})});
  }

  void add_probes(Id id, int i) {
    const Node node = graph_[id];
    const Id x = node.operands[i];
    if (node.op == Op::argmax || node.op == Op::argmin) {
      const Id y = node.op == Op::argmax ? x : add(Op::neg, {x});
      const Attributes along{.axes = node.attributes.axes, .keepdim = true};
      const Id is_near = add(Op::greater_equal, {moved(y, 1), add(Op::max, {y}, along)});
      const Id count = add(Op::sum, {add(Op::cast, {is_near})}, along);
      return void(pairs_.emplace_back(count, add(Op::minimum, {count, number(1)})));
    }
    for (const double tolerances : {-0.5, 0.5}) {
      std::vector<Id> operands = node.operands;
      operands[i] = moved(x, tolerances);
      // These give the same on both sides of their step.
      const bool is_point = node.op == Op::equal || node.op == Op::not_equal ||
                            (node.op == Op::cast && node.dtype == Dtype::boolean);
      if (!is_point) {
        pairs_.emplace_back(id, add(node.op, operands, node.attributes));
      } else if (const Id other = node.op == Op::cast ? number(0) : operands[1 - i]; other != x) {
        pairs_.emplace_back(add(Op::less, {x, other}), add(Op::less, {operands[i], other}));
      }
    }
  }

  ir::Graph graph_;
  std::vector<bool> is_exact_;
  std::vector<std::pair<Id, Id>> pairs_;
};

}  // namespace

bool is_ill_conditioned(const ir::Graph& graph, Arrays inputs, const Expected& expected,
                        Random& random, double noise, double share) {
  const auto moves = [&](bool rounds, double most) {
    reference::Evaluator evaluator(graph, views(inputs), rounds);
    for (int o = 0; o < length(expected); ++o) {
      const Id id = graph.outputs()[o];
      for (int i = 0; i < length(expected[o]); ++i) {
        if (graph[id].is_float() ? error_ratio(evaluator.at(id, i), expected[o][i]) > most
                                 : static_cast<Exact>(evaluator.whole(id, i)) != expected[o][i])
          return true;
      }
    }
    return false;
  };
  if (moves(true, 0.5) || StepProbes(graph).differ(inputs)) return true;
  for (Array& input : inputs) {
    for (Index i = 0; input.is_float() && i < input.size(); ++i)
      input[i] *= static_cast<float>(1 + noise * random.signed_unit());
  }
  return moves(false, share);
}

bool has_near_zero(const ir::Graph& graph, const Arrays& inputs) {
  ir::Graph exposed = graph;
  for (ir::Id id = 0; id < graph.size(); ++id) {
    if (graph[id].op != ir::Op::constant) exposed.add_output(id);
  }
  const auto values = reference_outputs(exposed, inputs);
  for (int o = 0; o < length(values); ++o) {
    const bool cancels = exposed[exposed.outputs()[o]].op == ir::Op::logsumexp;
    const auto is_tiny = [&](Exact x) { return (x != 0 || cancels) && std::abs(x) < 1e-12; };
    if (std::ranges::any_of(values[o], is_tiny)) return true;
  }
  return false;
}

}  // namespace tailfuse::testing
