// A backward pass computes activations again from what was saved. Such maps could run at once, and
// would then go to memory and back. Instead, each stage that needs one has it as a step of its own,
// or in its intake.
#include "cpu/schedule/passes.h"

namespace tailfuse::cpu {

std::vector<bool> find_repeated_maps(const Schedule& plan) {
  constexpr int kMostMaps = 16;
  const ir::Graph& graph = plan.graph;
  std::vector<bool> repeated(graph.size());
  if (!plan.policy.training.is_backward) return repeated;

  // For each node, the maps that make it from sources alone, and how many an intake would have.
  std::vector<int> maps(graph.size());
  std::vector<int> in_intake(graph.size());
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (!graph[graph.view_root(id)].is_op()) continue;
    const bool is_map = node.kind() == Kind::map && node.is_float();
    maps[id] = is_map ? 1 : node.kind() == Kind::view ? 0 : kMostMaps + 1;
    for (const Id operand : node.operands) {
      if (maps[operand] > kMostMaps || (is_map && graph[operand].shape == node.shape))
        maps[id] = std::min(maps[id] + maps[operand], kMostMaps + 1);
    }
    if (!is_map) continue;
    const std::optional<Id> flowing = node.rank() > 2 ? flowing_operand(graph, node) : std::nullopt;
    in_intake[id] = flowing ? in_intake[*flowing] + 1 : kLongestIntake + 1;
  }

  const ir::Users users = graph.users();
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const auto can_repeat = [&](Id reader) {
      const Node& user = graph[reader];
      if (has_intake(user.op))
        return in_intake[id] <= kLongestIntake &&
               std::count(user.operands.begin() + 1, user.operands.end(), id) == 0;
      if (needs_routine(user)) return false;
      return user.kind() == Kind::map ? user.shape == node.shape
                                      : user.kind() == Kind::reduce && user.operands.size() == 1;
    };
    repeated[id] = node.kind() == Kind::map && maps[id] <= kMostMaps &&
                   plan.placements[id].buffer < 0 && std::ranges::all_of(users[id], can_repeat);
  }
  return repeated;
}

}  // namespace tailfuse::cpu
