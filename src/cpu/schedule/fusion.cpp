#include "cpu/schedule/passes.h"

#include <cstdlib>
#include <set>

namespace tailfuse::cpu {
namespace {

constexpr int kMaxSteps = 96;  // Bounds the scratch memory of a tile, and the time to plan it.
constexpr int kUsualSteps = 4;
constexpr int kMostInBranch = 8;
constexpr int kUndecided = -1;

bool allows_lane_axis(const ir::Graph& graph, const Node& node, int axis) {
  if (axis == kUndecided) return true;
  if (node.kind() == Kind::rotation) return axis == node.rank() - 1;
  if (node.kind() == Kind::window) return sliding_axes(graph, node)[axis].is_identity();
  if (node.kind() == Kind::gather)
    return node.op != Op::upsample || node.shape[axis] == graph[node.operands[0]].shape[axis];
  return node.kind() != Kind::reduce || node.attributes.groups == 1 || axis == 1;
}

Contraction describe_contraction(const Schedule& plan, const Node& node, int lane_axis) {
  const ir::Graph& graph = plan.graph;
  const Shape& w = graph[node.operands[1]].shape;
  const Index groups = node.attributes.groups;
  const int channel = channel_axis(node);
  Contraction layer{.groups = groups,
                    .depth = graph[node.operands[0]].shape[channel] / groups,
                    .group_channels = node.shape[channel] / groups,
                    .taps = ir::has_weights(node) ? element_count(w) / (w[0] * w[1]) : 1,
                    .is_linear = node.op == Op::linear || node.op == Op::matmul,
                    .is_batched = node.op == Op::matmul,
                    .is_planar = lane_axis != channel,
                    .precision = node.precision,
                    .weights = graph[node.operands[1]].dtype,
                    .frozen = ir::has_weights(node) && plan.freezes(node)};
  // A few rows wait for their weights, and a packed copy of floats would have twice the bytes.
  constexpr Index kRowsWorthACopy = 128;
  if (layer.has_large_weights() && has_16_bits(layer.weights) &&
      element_count(node.shape) < kRowsWorthACopy * layer.group_channels)
    layer.frozen = false;
  return layer;
}

class Fusion {
 public:
  Fusion(const Schedule& plan, const Progress& progress, Id first_open, int lane_axis)
      : plan_(plan), graph_(plan.graph), progress_(progress), first_open_(first_open) {
    stage_.lane_axis = lane_axis;
    stage_.steps.reserve(kUsualSteps);
  }

  Stage grow(Id seed) && {
    const Node& first = graph_[seed];
    const bool reads_domain = first.kind() == Kind::reduce || first.kind() == Kind::window;
    stage_.domain = reads_domain ? graph_[first.operands[0]].shape : first.shape;
    // In order of id, so that a node comes up only after all its operands have.
    join(seed);
    for (Id id = next_user(seed); id < graph_.size() && length(stage_.steps) < kMaxSteps;
         id = next_user(id)) {
      if (!progress_.agenda.is_passive(id) && can_join(graph_[id]) && !wastes_lanes(id) &&
          !is_better_apart(graph_[id]))
        join(id);
    }
    for (Step& step : stage_.steps) {
      if (!computes(step) || progress_.repeated[step.node]) continue;
      const std::span<const Id> users = progress_.agenda.users(step.node);
      const auto is_elsewhere = [&](Id user) { return find(user) < 0; };
      step.stored = step.open || plan_.placements[step.node].buffer >= 0 ||
                    std::ranges::any_of(users, is_elsewhere);
      step.only_stores =
          ir::rounds_to_16_bits(graph_[step.node].op) && std::ranges::all_of(users, is_elsewhere);
    }
    return std::move(stage_);
  }

 private:
  int find(Id id) const {
    const auto step = std::ranges::find(stage_.steps, id, &Step::node);
    return step == stage_.steps.end() ? -1 : static_cast<int>(step - stage_.steps.begin());
  }

  // The first node after `id` that reads what the stage computes, or else the graph's size.
  Id next_user(Id id) const {
    Id next = graph_.size();
    for (const Step& step : stage_.steps) {
      if (!computes(step) || progress_.repeated[step.node]) continue;
      const std::span<const Id> users = progress_.agenda.users(step.node);
      if (const auto later = std::ranges::upper_bound(users, id); later != users.end())
        next = std::min(next, *later);
    }
    return next;
  }

  bool can_join(const Node& node) const {
    if (node.kind() == Kind::gather || node.kind() == Kind::contraction || needs_routine(node))
      return false;
    bool widens = node.kind() == Kind::map && node.shape != stage_.domain;
    for (int i = 0; i < length(node.operands); ++i) {
      const Id operand = node.operands[i];
      if (progress_.agenda.is_done(operand) || is_branch(operand, node)) continue;
      if (node.kind() == Kind::rotation && i > 0)
        return false;  // Each tile needs whole rows of it.
      const int step = find(operand);
      const bool is_centre = node.kind() == Kind::reduce && i == 1;
      if (step < 0 || (stage_.steps[step].open && !is_centre)) return false;
      widens = widens && graph_[operand].shape != node.shape;
    }
    // A map that is larger than what the stage feeds it would have that computed again in each
    // tile.
    return !widens && allows_lane_axis(graph_, node, stage_.lane_axis);
  }

  // Whether a few maps, which serve this user alone, make the operand from what is in memory. They
  // then join along with it, as the other half of a gate does.
  bool is_branch(Id operand, const Node& user) const {
    int room = kMostInBranch;
    return user.kind() == Kind::map && fits_branch(operand, user.shape, room);
  }

  bool fits_branch(Id id, const Shape& shape, int& room) const {
    const Node& node = graph_[id];
    const std::span<const Id> users = progress_.agenda.users(id);
    if (--room < 0 || node.kind() != Kind::map || node.shape != shape || needs_routine(node) ||
        progress_.agenda.is_passive(id) || users.front() != users.back() ||
        plan_.placements[id].buffer >= 0 || find(id) >= 0 || wastes_lanes(id))
      return false;
    return std::ranges::all_of(node.operands, [&](Id operand) {
      return progress_.agenda.is_done(operand) || fits_branch(operand, shape, room);
    });
  }

  // Where windows overlap, tiles repeat a contraction's work. That saves nothing if another layer
  // needs their operand in memory anyway.
  bool is_better_apart(const Node& node) const {
    if (node.kind() != Kind::window || !stage_.contraction) return false;
    const auto overlaps = [](const Sliding& axis) { return axis.stride < axis.kernel; };
    const auto is_layer = [&](Id id) { return graph_[id].kind() == Kind::contraction; };
    return std::ranges::any_of(progress_.agenda.users(node.operands[0]), is_layer) &&
           std::ranges::any_of(sliding_axes(graph_, node), overlaps);
  }

  // After a reduction over the lanes, a cell holds one value. A long formula on many of those is
  // better left to a stage with other lanes, unless this one needs the result.
  bool wastes_lanes(Id id) const {
    const Node& node = graph_[id];
    const int lane = stage_.lane_axis;
    if (lane == kUndecided || node.kind() != Kind::map || ir::info(node.op).cost < 16 ||
        node.shape[lane] > 1 || stage_.domain[lane] == 1 || element_count(node.shape) < 1 << 14)
      return false;
    std::set<Id> later = {id};
    for (int seen = 0; !later.empty() && seen < kMaxSteps; ++seen) {
      const Id next = later.extract(later.begin()).value();
      if (graph_[next].kind() != Kind::map) continue;
      if (graph_[next].shape[lane] > 1) return false;
      later.insert(progress_.agenda.users(next).begin(), progress_.agenda.users(next).end());
    }
    return true;
  }

  int step_for(Id operand) {
    if (const int step = find(operand); step >= 0) return step;
    if (progress_.repeated[operand] || !progress_.agenda.is_done(operand)) {
      join(operand);
      return length(stage_.steps) - 1;
    }
    const bool constant = graph_[operand].op == Op::constant;
    const Axes ones(stage_.domain.size(), 1);
    stage_.steps.push_back({.action = constant ? Action::constant : Action::load,
                            .node = operand,
                            .domain = constant ? ones : Axes(graph_[operand].shape),
                            .scale = ones});
    return length(stage_.steps) - 1;
  }

  void join(Id id) {
    const Node& node = graph_[id];
    Step step{.action = Action::map,
              .node = id,
              .domain = node.shape,
              .scale = Axes(node.shape.size(), 1)};
    if (node.kind() == Kind::contraction) {
      step.action = Action::contract;
      step.sliding = sliding_axes(graph_, node);
      stage_.contraction = describe_contraction(plan_, node, stage_.lane_axis);
      const auto intake = progress_.intakes.find(id);
      stage_.intake = intake != progress_.intakes.end() ? intake->second : Intake{node.operands[0]};
      stage_.contraction->is_gated = only_gates(graph_, stage_.intake, node);
    } else if (node.kind() == Kind::gather) {
      step.action = Action::gather;
      stage_.intake = {node.operands[0], {id}};
    } else {
      step.operands.reserve(node.operands.size());
      for (const Id operand : node.operands) {
        step.operands.push_back(step_for(operand));
        const Axes& scale = stage_.steps[step.operands.back()].scale;
        for (int axis = 0; axis < node.rank(); ++axis)
          step.scale[axis] = std::max(step.scale[axis], scale[axis]);
      }
    }
    if (node.kind() == Kind::rotation) {
      step.action = Action::rotate;
    } else if (node.kind() == Kind::window) {
      step.action = Action::window;
      step.sliding = sliding_axes(graph_, node);
      for (int axis = 0; axis < node.rank(); ++axis) {
        Index& scale = step.scale[axis];
        const Index most = stage_.domain[axis];
        scale = step.sliding[axis].stride > most / scale ? most : scale * step.sliding[axis].stride;
      }
    } else if (node.kind() == Kind::reduce) {
      step.action = Action::reduce;
      // A reduction and its centre are open together or not at all.
      const bool own_centre =
          node.operands.size() > 1 && !progress_.agenda.is_done(node.operands[1]);
      step.open = own_centre ? stage_.steps[step.operands[1]].open : id >= first_open_;
      if (step.open) step.domain = graph_[node.operands[0]].shape;
    }
    stage_.steps.push_back(std::move(step));
  }

  const Schedule& plan_;
  const ir::Graph& graph_;
  const Progress& progress_;
  Id first_open_;
  Stage stage_;
};

// Whether all that the stage reads in full is contiguous along this axis.
bool reads_along(const Schedule& plan, const Stage& stage, int axis) {
  const auto is_contiguous = [&](Id id) {
    return std::abs(plan.placements[id].strides[axis]) == 1;
  };
  return (stage.intake.source < 0 || is_contiguous(stage.intake.source)) &&
         std::ranges::all_of(stage.steps, [&](const Step& step) {
           return step.action != Action::load || plan.graph[step.node].shape != stage.domain ||
                  is_contiguous(step.node);
         });
}

// Without a contraction any axis can lie in the lanes. The best one fills them, is contiguous in
// memory, and suits the stage's windows and reductions.
int choose_lane_axis(const Schedule& plan, const Stage& trial, Id seed) {
  int best = 0;
  double best_score = -1;
  for (int axis = trial.rank() - 1; axis >= 0; --axis) {
    if (!allows_lane_axis(plan.graph, plan.graph[seed], axis)) continue;
    const Index extent = trial.domain[axis];
    double score = static_cast<double>(extent) / static_cast<double>(round_up(extent, kCell));
    const bool transposes = !reads_along(plan, trial, axis);
    bool reduces = false;
    for (const Step& step : trial.steps) {
      const Node& node = plan.graph[step.node];
      if (step.action == Action::load) continue;
      if (!allows_lane_axis(plan.graph, node, axis)) {
        score /= 4;
      } else if (step.action == Action::reduce) {
        reduces |= contains(node.attributes.axes, axis);
      }
    }
    const auto& k = plan.machine.costs->stage;
    score *= (transposes ? k.transposing : 1) * (reduces ? k.across_lanes : 1);
    if (score > best_score) {
      best = axis;
      best_score = score;
    }
  }
  return best;
}

// A sum or a mean of squares needs no pass that makes them.
void square_in_reductions(const ir::Graph& graph, Stage& stage) {
  for (Step& step : stage.steps) {
    const Op op = graph[step.node].op;
    if (step.action != Action::reduce || (op != Op::sum && op != Op::mean)) continue;
    const int squares = step.operands[0];
    Step& product = stage.steps[squares];
    const auto reads = [&](const Step& other) { return contains(other.operands, squares); };
    if (product.action != Action::map || graph[product.node].op != Op::mul || product.stored ||
        product.operands[0] != product.operands[1] || std::ranges::count_if(stage.steps, reads) > 1)
      continue;
    step.operands[0] = product.operands[0];
    step.squares = product.absorbed = true;
    product.operands.clear();
  }
}

// Marks the maps with which a stage without a contraction ends. Only loads may stand between them.
void find_strips(Stage& stage) {
  if (stage.contraction || !stage.has_whole_rows) return;
  const bool ends_with_store = stage.steps.back().only_stores;
  const int last = length(stage.steps) - (ends_with_store ? 2 : 1);
  for (int s = last; s >= 0; --s) {
    Step& step = stage.steps[s];
    if (s < last && !computes(step)) continue;
    // Only the last one's result outlives its strip.
    const bool is_needed_after =
        step.stored || (ends_with_store && stage.steps.back().operands[0] == s);
    if (step.action != Action::map || step.only_stores || step.absorbed ||
        step.domain != stage.steps[last].domain || (s < last && is_needed_after))
      return;
    step.in_strips = true;
  }
}

// Gives each step a scratch buffer, reusing those of values that nothing reads any more.
void assign_slots(const ir::Graph& graph, Stage& stage) {
  std::vector<int> last_use(stage.steps.size(), -1);
  for (int s = 0; s < length(stage.steps); ++s) {
    for (const int operand : stage.steps[s].operands) last_use[operand] = s;
  }
  std::vector<int> idle;
  for (int s = 0; s < length(stage.steps); ++s) {
    Step& step = stage.steps[s];
    const Shape& shape = graph[step.node].shape;
    step.kept =
        step.action == Action::constant || (step.action == Action::load && shape != stage.domain &&
                                            graph[stage.steps[last_use[s]].node].shape != shape);
    std::set<int> dying;
    for (const int operand : step.operands) {
      const Step& from = stage.steps[operand];
      if (last_use[operand] != s || from.kept) continue;
      dying.insert(from.slot);
      // A computed value is the better one to take over: it may lie where the result goes.
      const bool is_better = step.overwrites < 0 || !computes(stage.steps[step.overwrites]);
      if (step.action == Action::map && is_better && graph[from.node].shape == shape) {
        step.overwrites = operand;
      }
    }
    if (step.overwrites >= 0) {
      step.slot = stage.steps[step.overwrites].slot;
      dying.erase(step.slot);
    } else if (step.kept || idle.empty()) {
      step.slot = stage.slots++;
    } else {
      step.slot = idle.back();
      idle.pop_back();
    }
    // A map in strips reads its operands only after all later loads.
    if (!step.in_strips) idle.insert(idle.end(), dying.begin(), dying.end());
    if (last_use[s] < 0) idle.push_back(step.slot);
  }
}

// A copy reads memory in its order, and spares later users the conflicts of short rows that lie a
// power of two apart. So the first user must read in that order too, as a reduction does where rows
// are long.
void find_borrowings(const ir::Graph& graph, Stage& stage) {
  constexpr Index kMostRowsAtOnce = 8;
  for (int s = 0; s < length(stage.steps); ++s) {
    if (stage.steps[s].action != Action::load) continue;
    const auto reads = [&](const Step& step) { return std::ranges::count(step.operands, s) > 0; };
    const Step& first = *std::ranges::find_if(stage.steps, reads);
    const Shape& axes = graph[first.node].attributes.axes;
    const auto is_short = [&](Index axis) {
      return axis == stage.lane_axis || stage.domain[axis] == 1;
    };
    const bool keeps_order = first.action != Action::reduce || std::ranges::all_of(axes, is_short);
    const auto is_long = [](const Sliding& window) { return window.most_taps() > kMostRowsAtOnce; };
    if (!keeps_order && stage.has_whole_rows) stage.steps[s].borrowing = Borrowing::long_rows;
    if (!keeps_order || graph[first.node].op == Op::span_sum ||
        std::ranges::any_of(first.sliding, is_long))
      continue;
    const bool is_read_once = std::ranges::count_if(stage.steps, reads) == 1;
    stage.steps[s].borrowing =
        is_read_once && !stage.steps[s].kept ? Borrowing::always : Borrowing::long_rows;
  }
}

}  // namespace

Stage fuse(const Schedule& plan, const Progress& progress, Id seed, Id first_open, bool is_planar) {
  const Node& node = plan.graph[seed];
  int lane_axis = is_planar ? node.rank() - 1 : channel_axis(node);
  if (node.kind() != Kind::contraction) {
    lane_axis =
        choose_lane_axis(plan, Fusion(plan, progress, first_open, kUndecided).grow(seed), seed);
  }
  Stage stage = Fusion(plan, progress, first_open, lane_axis).grow(seed);
  stage.has_whole_rows = stage.contraction ? is_planar : reads_along(plan, stage, lane_axis);
  square_in_reductions(plan.graph, stage);
  find_strips(stage);
  assign_slots(plan.graph, stage);
  find_borrowings(plan.graph, stage);
  return stage;
}

}  // namespace tailfuse::cpu
