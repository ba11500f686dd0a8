#include "cuda/schedule/storage.h"

#include "cuda/schedule/views.h"

namespace tailfuse::cuda {

ir::Graph with_narrow_inputs(const ir::Graph& graph) {
  const ir::Users users = graph.users();
  const auto is_only_an_input = [&](Id id) {
    const Kind kind = graph[id].kind();
    return (kind == Kind::map || kind == Kind::contraction || kind == Kind::window) &&
           graph[id].dtype == Dtype::float32 && users[id].size() == 1 &&
           std::ranges::count(graph.outputs(), id) == 0;
  };
  ir::Graph result;
  std::vector<Id> moved;
  for (Id id = 0; id < graph.size(); ++id) {
    Node node = graph[id];
    const bool narrows = has_16_bits(node.precision) && !is_depthwise(graph, node) &&
                         is_only_an_input(node.operands[0]);
    for (Id& operand : node.operands) operand = moved[operand];
    if (narrows) {
      node.operands[0] = result.add({.op = ir::conversion_to(node.precision),
                                     .operands = {node.operands[0]},
                                     .origin = result[node.operands[0]].origin});
    }
    moved.push_back(result.add_inferred(std::move(node)));
  }
  for (const Id output : graph.outputs()) result.add_output(moved[output]);
  return result;
}

std::vector<Id> absorb_casts(plan::Plan& plan) {
  const ir::Graph& graph = plan.graph;
  std::vector<Id> casts;
  for (Id id = 0; id < graph.size(); ++id) {
    if (!ir::rounds_to_16_bits(graph[id].op)) continue;
    const Id operand = graph[id].operands[0];
    const Node& root = graph[graph.view_root(operand)];
    plan::Placement& place = plan.placements[id];
    if (root.kind() != Kind::source || root.dtype != Dtype::float32 || place.buffer >= 0) continue;
    // If it has strides, views of it have been placed by them.
    if (!place.strides.empty() && (plan.placements[operand].offset != 0 ||
                                   broadcast_strides(plan, operand) != broadcast_strides(plan, id)))
      continue;
    place = plan.placements[operand];
    casts.push_back(id);
  }
  return casts;
}

Id stored_root(const plan::Plan& plan, Id id) {
  const ir::Graph& graph = plan.graph;
  const Id root = graph.view_root(id);
  const int buffer = plan.placements[root].buffer;
  return buffer >= 0 && buffer < length(graph.sources()) ? graph.sources()[buffer] : root;
}

Dtype stored_type(const plan::Plan& plan, Id id) { return plan.graph[stored_root(plan, id)].dtype; }

Format format_of(const plan::Plan& plan, Id id) {
  const Dtype dtype = plan.graph[id].dtype;
  const bool is_cast = dtype != stored_type(plan, id);
  if (dtype == Dtype::bfloat16) return is_cast ? Format::cast_to_bfloat16 : Format::bfloat16;
  if (dtype == Dtype::float16) return is_cast ? Format::cast_to_float16 : Format::float16;
  return Format::float32;
}

bool is_aligned(const plan::Plan& plan, Id id, const Policy& policy) {
  const int buffer = plan.placements[plan.graph.view_root(id)].buffer;
  return plan.placements[id].offset * about(stored_type(plan, id)).bytes % kPacketBytes == 0 &&
         (buffer >= plan.first_workspace || std::ranges::count(policy.misaligned, buffer) == 0);
}

}  // namespace tailfuse::cuda
