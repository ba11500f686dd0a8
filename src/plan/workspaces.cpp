// Memory for the values that pass from stage to stage, shared by those whose lives do not overlap.
#include "plan/plan.h"

#include <numeric>
#include <utility>

namespace tailfuse::plan {
namespace {

// Calls visit(node, stage) for all that each stage reads from memory or writes there.
template <class Visit>
void for_each_access(const std::vector<Traffic>& stages, Visit visit) {
  for (int s = 0; s < length(stages); ++s) {
    for (const Id id : stages[s].reads) visit(id, s);
    for (const Traffic::Write& write : stages[s].writes) visit(write.node, s);
  }
}

// A value can wait in the buffer of the result that replaces it, if that stage is its last.
// `last_stage` is -1 for a value that is read through a view.
void finish_in_place(Plan& plan, const Traffic::Write& write, int s,
                     const std::vector<int>& last_stage) {
  const Placement& place = plan.placements[write.node];
  const auto found = std::ranges::find_if(write.may_replace, [&](Id id) {
    const Placement& waiting = plan.placements[id];
    return last_stage[id] == s && waiting.buffer < 0 &&
           plan.graph[id].dtype == plan.graph[write.node].dtype &&
           waiting.strides == place.strides && waiting.spare_channels == place.spare_channels;
  });
  if (found != write.may_replace.end() && place.channel_offsets.empty())
    plan.placements[*found] = place;
}

// How far below the start of workspace j, or above it, workspace i must start while both live.
std::pair<Index, Index> clearance(const std::vector<Workspace>& workspaces, int i, int j) {
  const Workspace& own = workspaces[i];
  const Workspace& other = workspaces[j];
  if (own.overlap.input == j) return {own.overlap.below, own.overlap.above};
  if (other.overlap.input == i) return {other.overlap.above, other.overlap.below};
  return {own.floats, other.floats};
}

}  // namespace

void assign_workspaces(Plan& plan, const std::vector<Traffic>& stages) {
  const ir::Graph& graph = plan.graph;
  std::vector<int> last_stage(graph.size());
  for_each_access(stages, [&](Id id, int s) { last_stage[id] = s; });
  for (Id id = 0; id < graph.size(); ++id) {
    if (graph[id].kind() == Kind::view) last_stage[id] = last_stage[graph[id].operands[0]] = -1;
  }
  for (int s = length(stages) - 1; s >= 0; --s) {
    for (const Traffic::Write& write : stages[s].writes) {
      int& buffer = plan.placements[write.node].buffer;
      if (buffer >= 0) continue;
      buffer = plan.first_workspace + length(plan.workspaces);
      Shape shape = graph[write.node].shape;
      if (const Index spare = plan.placements[write.node].spare_channels) shape[1] += spare;
      plan.workspaces.push_back(
          {.floats = floats_for(element_count(shape), graph[write.node].dtype)});
    }
    for (const Traffic::Write& write : stages[s].writes)
      finish_in_place(plan, write, s, last_stage);
  }
  for (Id id = 0; id < graph.size(); ++id) {
    if (graph[id].kind() == Kind::view)
      plan.placements[id].buffer = plan.placements[graph[id].operands[0]].buffer;
  }
  for (Workspace& workspace : plan.workspaces) workspace.first_stage = length(stages);
  for_each_access(stages, [&](Id id, int s) {
    const int index = plan.placements[id].buffer - plan.first_workspace;
    if (index < 0) return;
    Workspace& workspace = plan.workspaces[index];
    workspace.first_stage = std::min(workspace.first_stage, s);
    workspace.last_stage = s;
  });
}

// The largest first, each at the lowest offset that suits it for all its life.
Index lay_out(std::vector<Workspace>& workspaces) {
  constexpr Index kAlignment = 64;
  std::vector<int> order(workspaces.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](int i) { return workspaces[i].floats; });
  const auto offset_of = [&](int i) { return workspaces[i].offset; };
  std::vector<int> placed;  // By offset.
  Index total = 0;
  for (const int i : order) {
    Workspace& next = workspaces[i];
    next.offset = 0;
    // An offset that overlaps one workspace rightly may be pushed further into it by another.
    for (Index before = -1; std::exchange(before, next.offset) != next.offset;) {
      for (const int j : placed) {
        const Workspace& other = workspaces[j];
        if (other.offset >= next.offset + next.floats) break;
        if (other.first_stage > next.last_stage || next.first_stage > other.last_stage) continue;
        const auto [below, above] = clearance(workspaces, i, j);
        if (next.offset > other.offset - below)
          next.offset = std::max(next.offset, round_up(other.offset + above, kAlignment));
      }
    }
    placed.insert(std::ranges::upper_bound(placed, next.offset, {}, offset_of), i);
    total = std::max(total, next.offset + next.floats);
  }
  return total;
}

}  // namespace tailfuse::plan
