#include "plan/workspaces.h"

#include <numeric>
#include <utility>

namespace tailfuse::plan {
namespace {

using ir::Id;
using ir::Kind;

// What the stage's contraction or gather reads, at other places than a tile's own.
std::vector<Id> read_around(const ir::Graph& graph, const Stage& stage) {
  std::vector<Id> readers = stage.head.nodes;
  if (stage.contraction) readers.push_back(stage.steps[0].node);
  std::vector<Id> read;
  for (const Id id : readers) std::ranges::copy(graph[id].operands, std::back_inserter(read));
  return read;
}

// Calls visit(node, stage) for all that each stage reads from memory or writes there, in order.
template <class Visit>
void for_each_access(const Plan& plan, Visit visit) {
  for (int s = 0; s < length(plan.stages); ++s) {
    for (const Id id : read_around(plan.graph, plan.stages[s])) visit(id, s);
    for (const Step& step : plan.stages[s].steps) {
      if (step.stored || step.action == Action::load) visit(step.node, s);
    }
  }
}

// A value can wait in the buffer of the result that replaces it, if every tile of that stage reads
// only its own part of the value, and has done so before it writes the result. `last_stage` is -1
// for a value that is read through a view.
void finish_in_place(Plan& plan, int s, const std::vector<int>& last_stage) {
  const Stage& stage = plan.stages[s];
  if (std::ranges::count(stage.steps, Action::window, &Step::action) > 0) return;
  const std::vector<Id> around = read_around(plan.graph, stage);
  std::vector<int> last_use(stage.steps.size());
  for (int i = 0; i < length(stage.steps); ++i) {
    for (const int operand : stage.steps[i].operands) last_use[operand] = i;
  }
  for (int i = 0; i < length(stage.steps); ++i) {
    const Step& result = stage.steps[i];
    const Placement& place = plan.placements[result.node];
    if (!result.stored || result.open || result.domain != stage.domain ||
        !place.channel_offsets.empty())
      continue;
    for (int j = 0; j < i; ++j) {
      const Step& step = stage.steps[j];
      Placement& waiting = plan.placements[step.node];
      if (step.action != Action::load || step.domain != stage.domain || last_use[j] > i ||
          last_stage[step.node] != s || waiting.buffer >= 0 || waiting.strides != place.strides ||
          std::ranges::count(around, step.node) > 0 || (result.in_memory && !step.absorbed))
        continue;
      waiting = place;
      break;
    }
  }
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

void assign_workspaces(Plan& plan) {
  const ir::Graph& graph = plan.graph;
  std::vector<int> last_stage(graph.size());
  for_each_access(plan, [&](Id id, int s) { last_stage[id] = s; });
  for (Id id = 0; id < graph.size(); ++id) {
    if (graph[id].kind() == Kind::view) last_stage[id] = last_stage[graph[id].operands[0]] = -1;
  }
  for (int s = length(plan.stages) - 1; s >= 0; --s) {
    for (const Step& step : plan.stages[s].steps) {
      int& buffer = plan.placements[step.node].buffer;
      if (!step.stored || buffer >= 0) continue;
      buffer = plan.first_workspace + length(plan.workspaces);
      plan.workspaces.push_back({.floats = element_count(graph[step.node].shape)});
    }
    finish_in_place(plan, s, last_stage);
  }
  for (Id id = 0; id < graph.size(); ++id) {
    if (graph[id].kind() == Kind::view)
      plan.placements[id].buffer = plan.placements[graph[id].operands[0]].buffer;
  }
  for (Workspace& workspace : plan.workspaces) workspace.first_stage = length(plan.stages);
  for_each_access(plan, [&](Id id, int s) {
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
