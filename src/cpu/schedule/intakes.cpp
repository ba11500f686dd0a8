#include "cpu/schedule/passes.h"

#include <cmath>

namespace tailfuse::cpu {

std::optional<Id> flowing_operand(const ir::Graph& graph, const Node& node) {
  const auto same_leading_axes = [&](Id id) {
    return std::equal(node.shape.begin(), node.shape.begin() + 2, graph[id].shape.begin());
  };
  if (node.kind() == Kind::gather && same_leading_axes(node.operands[0])) return node.operands[0];
  if (node.kind() != Kind::map) return std::nullopt;
  const auto full =
      std::ranges::find(node.operands, node.shape, [&](Id id) { return graph[id].shape; });
  if (full == node.operands.end()) return std::nullopt;
  const auto is_per_channel = [&](Id id) {
    const Shape& shape = graph[id].shape;
    return id == *full || shape.empty() || element_count(shape) == shape[0] * shape[1];
  };
  return std::ranges::all_of(node.operands, is_per_channel) ? std::optional(*full) : std::nullopt;
}

namespace {

// A map costs least in the tail of the stage that makes its operand, where no halo repeats it. So
// an intake begins with a gather, or at a value that has to be in memory in any case.
Intake intake_of(const Schedule& plan, const ir::Users& users, const std::vector<bool>& repeated,
                 const Node& convolution) {
  const ir::Graph& graph = plan.graph;
  const auto is_private = [&](Id id) {
    return repeated[id] || (plan.placements[id].buffer < 0 &&
                            std::ranges::count(users[id], users[id][0]) == length(users[id]));
  };
  Intake intake{convolution.operands[0]};
  std::vector<Id> chain;
  for (Id id = intake.source; length(chain) < kLongestIntake && is_private(id);) {
    const Node& node = graph[id];
    const std::optional<Id> operand = flowing_operand(graph, node);
    // Only the last op may fill, and the convolution may not read the value in another role.
    if (!operand || (node.op == Op::pad && !chain.empty()) ||
        std::ranges::count(convolution.operands, id) > 1)
      break;
    chain.insert(chain.begin(), id);
    id = *operand;
    if (node.kind() == Kind::gather || graph[id].kind() == Kind::view || !is_private(id))
      intake = {id, chain};
  }
  return intake;
}

}  // namespace

bool only_gates(const ir::Graph& graph, const Intake& intake, const Node& layer) {
  if (intake.nodes.size() != 1 || layer.op != Op::conv || layer.attributes.groups > 1 ||
      layer.shape[0] > 1)
    return false;
  const Node& product = graph[intake.nodes[0]];
  if (product.op != Op::mul || std::ranges::count(product.operands, intake.source) != 1)
    return false;
  const Node& gate = graph[product.operands[product.operands[0] == intake.source ? 1 : 0]];
  const auto is_small = [&](int bound) {
    const Node& number = graph[gate.operands[bound]];
    return number.op == Op::constant && std::abs(number.value) <= 1;
  };
  const Shape& weights = graph[layer.operands[1]].shape;
  return (gate.op == Op::sigmoid || gate.op == Op::hardsigmoid ||
          (gate.op == Op::clamp && is_small(1) && is_small(2))) &&
         element_count(gate.shape) == weights[1] &&
         element_count(weights) == weights[0] * weights[1] &&
         std::ranges::count(layer.attributes.padding, 0) == layer.rank() - 2;
}

std::map<Id, Intake> find_intakes(const Schedule& plan, const std::vector<bool>& repeated) {
  const ir::Users users = plan.graph.users();
  std::map<Id, Intake> intakes;
  for (Id id = 0; id < plan.graph.size(); ++id) {
    const Node& node = plan.graph[id];
    if (has_intake(node.op)) intakes[id] = intake_of(plan, users, repeated, node);
  }
  return intakes;
}

}  // namespace tailfuse::cpu
