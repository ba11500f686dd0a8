#include "plan/placement.h"

#include <utility>

namespace tailfuse::plan {
namespace {

using ir::Id;
using ir::Kind;
using ir::Node;
using ir::Op;

std::optional<Shape> view_strides(const Node& view, const Shape& base_shape, const Shape& base) {
  if (view.op == Op::reshape) return reshaped_strides(base_shape, base, view.shape);
  Shape strides = base;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.op == Op::permute) strides[axis] = base[view.attributes.axes[axis]];
    if (view.op == Op::broadcast && base_shape[axis] == 1) strides[axis] = 0;
  }
  return strides;
}

// The strides that the root of `id` needs for `id` to have `strides`.
std::optional<Shape> root_strides(const ir::Graph& graph, Id id, Shape strides) {
  for (; graph[id].kind() == Kind::view; id = graph[id].operands[0]) {
    const Node& view = graph[id];
    if (view.op == Op::broadcast) return std::nullopt;
    std::optional<Shape> base = strides;
    if (view.op == Op::reshape) {
      base = reshaped_strides(view.shape, strides, graph[view.operands[0]].shape);
      if (!base) return std::nullopt;
    } else {
      for (int axis = 0; axis < view.rank(); ++axis)
        (*base)[view.attributes.axes[axis]] = strides[axis];
    }
    strides = *base;
  }
  return strides;
}

class Boundary {
 public:
  Boundary(const ir::Graph& graph, const std::vector<Shape>& strides)
      : old_(graph), strides_(strides), homes_(graph.size()), moved_(graph.size()) {}

  Plan place() && {
    const int sources = length(old_.sources());
    for (int i = 0; i < sources; ++i) homes_[old_.sources()[i]] = {i, strides_[i]};
    for (int i = 0; i < length(old_.outputs()); ++i) claim(old_.outputs()[i], sources + i);
    for (Id id = 0; id < old_.size(); ++id) copy_node(id);
    for (int i = 0; i < length(old_.outputs()); ++i) {
      Id id = moved_[old_.outputs()[i]];
      if (plan_.placements[id].buffer != sources + i)
        id = add_copy(id, {sources + i, strides_[sources + i]});
      plan_.graph.add_output(id);
    }
    return std::move(plan_);
  }

 private:
  // Lets the op behind an output write straight to the output's buffer.
  void claim(Id output, int buffer) {
    Placement& home = homes_[old_.view_root(output)];
    if (home.buffer >= 0) return;
    if (auto strides = root_strides(old_, output, strides_[buffer])) home = {buffer, *strides};
  }

  Id add(Node node, Placement placement) {
    plan_.placements.push_back(std::move(placement));
    return plan_.graph.add(std::move(node));
  }

  Id add_copy(Id id, Placement placement) {
    if (plan_.graph[id].rank() == 0) {  // A stage needs an axis.
      id = add_view(
          {.op = Op::reshape, .operands = {id}, .attributes = {.shape = {1}}, .shape = {1}});
      placement.strides = {1};
    }
    return add({.op = Op::copy, .operands = {id}}, std::move(placement));
  }

  Id add_view(Node view) {
    const Shape base_shape = plan_.graph[view.operands[0]].shape;
    Placement& base = plan_.placements[view.operands[0]];
    if (base.strides.empty()) base.strides = dense_strides(base_shape);
    if (auto strides = view_strides(view, base_shape, base.strides)) {
      return add(std::move(view), {base.buffer, *strides});
    }
    view.operands[0] = add_copy(view.operands[0], {-1, dense_strides(base_shape)});
    const Shape strides = dense_strides(view.shape);
    return add(std::move(view), {-1, strides});
  }

  void copy_node(Id id) {
    Node node = old_[id];
    for (Id& operand : node.operands) operand = moved_[operand];
    moved_[id] =
        node.kind() == Kind::view ? add_view(std::move(node)) : add(std::move(node), homes_[id]);
  }

  const ir::Graph& old_;
  const std::vector<Shape>& strides_;
  std::vector<Placement> homes_;
  std::vector<Id> moved_;
  Plan plan_;
};

// The stages that write each node and that last read it, through views too.
std::vector<Workspace> lifetimes(const Plan& plan) {
  std::vector<Workspace> lives(plan.graph.size());
  for (int s = 0; s < length(plan.stages); ++s) {
    for (const Step& step : plan.stages[s].steps) {
      if (step.stored) lives[step.node] = {element_count(plan.graph[step.node].shape), s, s};
      if (step.action == Action::load) lives[plan.graph.view_root(step.node)].last_stage = s;
      if (step.action != Action::contract) continue;
      for (const Id operand : plan.graph[step.node].operands)
        lives[plan.graph.view_root(operand)].last_stage = s;
    }
  }
  return lives;
}

// A value can wait in the buffer of the result that replaces it, if every tile of that stage reads
// only its own part of the value, and does so before it writes the result.
void finish_in_place(Plan& plan, int s, const std::vector<Workspace>& lives,
                     const std::vector<bool>& viewed) {
  const Stage& stage = plan.stages[s];
  const auto is_window = [](const Step& step) { return step.action == Action::window; };
  if (stage.contraction || std::ranges::any_of(stage.steps, is_window)) return;
  std::vector<Id> waiting;
  for (const Step& step : stage.steps) {
    const Placement& placement = plan.placements[step.node];
    if (step.action == Action::load && step.domain == stage.domain && placement.buffer < 0 &&
        !viewed[step.node] && lives[step.node].last_stage == s) {
      waiting.push_back(step.node);
    }
    if (!step.stored || step.open || placement.buffer < 0) continue;
    const auto match = std::ranges::find_if(waiting, [&](Id id) {
      return plan.graph[id].shape == plan.graph[step.node].shape &&
             plan.placements[id].strides == placement.strides;
    });
    if (match == waiting.end()) continue;
    plan.placements[*match].buffer = placement.buffer;
    waiting.erase(match);
  }
}

}  // namespace

Plan place_boundary(const ir::Graph& graph, const std::vector<Shape>& strides) {
  return Boundary(graph, strides).place();
}

Shape strides_in(const Plan& plan, const Stage& stage, Id id) {
  if (!plan.placements[id].strides.empty()) return plan.placements[id].strides;
  const Shape& shape = plan.graph[id].shape;
  if (std::ranges::any_of(stage.steps, &Step::open)) {
    // It waits for statistics. With an output's strides, it may be finished in that output.
    for (const Id output : plan.graph.outputs()) {
      const Id root = plan.graph.view_root(output);
      if (plan.graph[root].shape != shape) continue;
      // The same order of axes, without any gaps that the caller's buffer has.
      const Shape& like = plan.placements[root].strides;
      Shape order(shape.size());
      for (int axis = 0; axis < length(shape); ++axis) order[axis] = length(shape) - 1 - axis;
      std::ranges::stable_sort(order, {}, [&](Index axis) { return like[axis]; });
      Shape strides = like;
      Index stride = 1;
      for (const Index axis : order) {
        if (shape[axis] > 1) strides[axis] = std::exchange(stride, stride * shape[axis]);
      }
      return strides;
    }
  }
  return dense_strides(shape, stage.lane_axis);
}

void assign_workspaces(Plan& plan) {
  const ir::Graph& graph = plan.graph;
  const std::vector<Workspace> lives = lifetimes(plan);
  std::vector<bool> viewed(graph.size());
  for (Id id = 0; id < graph.size(); ++id) {
    if (graph[id].kind() == Kind::view) viewed[id] = viewed[graph[id].operands[0]] = true;
  }
  for (int s = length(plan.stages) - 1; s >= 0; --s) finish_in_place(plan, s, lives, viewed);
  for (Id id = 0; id < graph.size(); ++id) {
    int& buffer = plan.placements[id].buffer;
    if (graph[id].kind() == Kind::view) {
      buffer = plan.placements[graph[id].operands[0]].buffer;
    } else if (buffer < 0 && lives[id].floats > 0) {
      buffer = plan.first_workspace() + length(plan.workspaces);
      plan.workspaces.push_back(lives[id]);
    }
  }
}

}  // namespace tailfuse::plan
