#include "cpu/cost/model.h"

#include <numeric>
#include <utility>

namespace tailfuse::cpu {
namespace {

constexpr double kScratchBytes = 48 << 20;
constexpr double kScratchBytesEach = 4 << 20;

// For one cell.
double arithmetic_cycles(const Node& node, const Machine& machine) {
  return ir::info(node.op).cost * machine.vectors_per_cell() * machine.costs->stage.instruction;
}

// Such a stage seldom has a tile in scratch, since it works on its tensors where they lie.
bool is_one_pass(const Stage& stage) {
  const auto count = std::ranges::count_if(
      stage.steps, [](const Step& step) { return computes(step) && !step.absorbed; });
  return !stage.contraction && stage.has_whole_rows &&
         (count == 1 || count == std::ranges::count(stage.steps, Action::map, &Step::action));
}

// Some ways to share `tiles` evenly among at most so many tasks.
Shape task_extents(Index tiles, Index most) {
  Shape extents;
  for (Index tasks = 1; extents.empty() || (extents.back() > 1 && tasks <= most);
       tasks += std::max<Index>(1, tasks / 4 * 2)) {
    if (const Index extent = ceil_div(tiles, tasks); !contains(extents, extent))
      extents.push_back(extent);
  }
  return extents;
}

}  // namespace

CostModel::CostModel(const Schedule& plan, const Stage& stage, const Machine& machine)
    : graph_(plan.graph),
      machine_(machine),
      hurries_(plan.policy.hurries),
      ranges_(stage.rank() * stage.steps.size()),
      slot_cells_(stage.slots) {
  strides_.reserve(stage.steps.size());
  for (const Step& step : stage.steps) {
    const bool moves = (step.action == Action::load && !step.kept) || (step.stored && !step.open);
    const Shape& placed = plan.placements[step.node].strides;
    strides_.push_back(!moves           ? Axes()
                       : placed.empty() ? Axes(strides_in(plan, stage, step.node))
                                        : Axes(placed));
  }
  const auto note_lines = [&](Id id) {
    const int buffer = plan.placements[id].buffer;
    const double bytes = real(element_count(graph_[id].shape)) * sizeof(float);
    if (buffer < 0 || buffer >= plan.first_workspace)
      cached_lines_ +=
          bytes / kCellBytes * (1 - spilled(bytes, real(machine.l2_bytes * machine.threads)));
  };
  for (int s = 0; s < length(stage.steps); ++s) {
    if (!strides_[s].empty() && stage.steps[s].action != Action::constant)
      note_lines(stage.steps[s].node);
  }
  if (stage.intake.source >= 0) {
    note_lines(stage.intake.source);
    input_strides_ = plan.placements[stage.intake.source].strides;
  }
  if (stage.steps[0].action == Action::gather && strides_[0].empty()) strides_[0] = input_strides_;
  for (const Id id : stage.intake.nodes)
    intake_cycles_ += std::max(machine.costs->stage.intake, arithmetic_cycles(graph_[id], machine));
}

// A tile from the middle has halos on both sides, and is not the short last one.
void CostModel::find_typical_tile(const Stage& stage) const {
  for (int axis = 0; axis < stage.rank(); ++axis) {
    if (std::exchange(tile_[axis], stage.tile[axis]) != stage.tile[axis])
      needed_ranges(graph_, stage, axis, (stage.tile_counts[axis] - 1) / 2, ranges(axis));
  }
}

Piece CostModel::piece(const Stage& stage) const {
  return {machine_, input_strides_, real(element_count(graph_[stage.intake.source].shape)),
          intake_cycles_};
}

double CostModel::cells(const Stage& stage, int step) const {
  double count = 1;
  for (int axis = 0; axis < stage.rank(); ++axis) {
    const Index size = ranges(axis)[step].size();
    count *= real(axis == stage.lane_axis ? ceil_div(size, kCell) : size);
  }
  return count;
}

double CostModel::tile_cycles(const Stage& stage, const Cost& cost) const {
  const auto& k = machine_.costs->stage;
  std::ranges::fill(slot_cells_, 0);
  const int pooled = stage.pools_in_method() ? 1 : 0;
  for (int s = pooled; s < length(stage.steps); ++s) {
    double& most = slot_cells_[stage.steps[s].slot];
    most = std::max(most, cells(stage, s));
  }
  const double footprint = std::reduce(slot_cells_.begin(), slot_cells_.end()) * kCellBytes;
  const double pass =
      tail_cycles_per_cell(footprint * (is_one_pass(stage) ? k.one_pass : 1), machine_);

  double tail = 0;
  for (int s = pooled; s < length(stage.steps); ++s) {
    const Step& step = stage.steps[s];
    tail += k.step;
    if (step.kept) continue;
    const bool reduces = step.action == Action::reduce || step.action == Action::window;
    const double arithmetic = arithmetic_cycles(graph_[step.node], machine_);
    if (!step.only_stores && (pooled == 0 || s > 1))
      tail += cells(stage, reduces ? step.operands[0] : s) * std::max(pass, arithmetic);
    if (step.open) tail += cells(stage, s) * kCell * k.merged;
    if (strides_[s].empty()) continue;
    Extents extents{};
    for (int axis = 0; axis < stage.rank(); ++axis) extents[axis] = ranges(axis)[s].size();
    tail += transfer_cycles(extents, strides_[s], real(element_count(step.domain)), machine_);
    if (!step.stored || strides_[s][stage.lane_axis] == 1 || step.domain[stage.lane_axis] == 1)
      continue;
    const double bytes = real(element_count(step.domain)) * sizeof(float);
    tail += cells(stage, s) * machine_.costs->memory.transposed *
            spilled(bytes, real(machine_.l2_bytes * machine_.threads)) *
            (1 - spilled(bytes, real(kHugeOutput) * sizeof(float)));
  }
  // Past its share of scratch memory, a tile is taken only if no other will do.
  const double spare = pooled * cells(stage, 0) * kCellBytes;  // Should the method decline.
  const double share = std::min(kScratchBytesEach, kScratchBytes / machine_.threads);
  return (cost.per_piece + tail) * std::max(1.0, (footprint + spare + cost.scratch_bytes) / share);
}

double CostModel::rounds(const Stage& stage, const Extents& task) const {
  // The last task on each axis may be short.
  double filled = 1;
  Index full_tasks = 1;
  for (int axis = 0; axis < stage.rank(); ++axis) {
    const Index covered = stage.tile[axis] * round_up(stage.tile_counts[axis], task[axis]);
    const Grid grid = axis == stage.lane_axis ? Grid{kCell} : stage.grid(axis);
    const Index needed = round_up(stage.domain[axis] + grid.lead, grid.span);
    filled *= std::min(1.0, real(needed) / real(covered));
    full_tasks *= std::clamp<Index>(needed / (stage.tile[axis] * task[axis]), 1,
                                    ceil_div(stage.tile_counts[axis], task[axis]));
  }
  // Threads never finish together: on average, a part of a task is spent waiting.
  const auto& k = machine_.costs->stage;
  const Index tasks = stage.count_tasks(task);
  const int threads = machine_.threads;
  const double waiting = threads == 1 ? 0 : tasks == threads ? k.even_wait : k.uneven_wait;
  return std::max(real(ceil_div(full_tasks, threads)), filled * real(ceil_div(tasks, threads))) +
         waiting;
}

// Each thread takes neighbouring tasks. Where those make one stretch of memory, it finds in its own
// cache what it wrote in the stage before. Otherwise most lines come from the other cores.
double CostModel::crossing_cycles(const Stage& stage) const {
  double stretches = 1;
  for (int axis = 0; axis < stage.rank(); ++axis) {
    if (axis == stage.lane_axis) continue;
    stretches *= real(stage.tile_counts[axis]);
    if (stage.tile[axis] > 1) break;
  }
  const double crossing = std::max(1 - stretches / machine_.threads, 0.0);
  return crossing * cached_lines_ / machine_.threads * machine_.costs->memory.crossing;
}

Estimate CostModel::with_blocks(const Stage& stage, const Extents& task, double per_tile) const {
  Piece block = piece(stage);
  Index tiles = 1;
  for (int a = 0; a < stage.rank(); ++a) {
    block.box[a].end = std::min(task[a] * stage.tile[a], stage.domain[a]);
    tiles *= task[a];
  }
  const Cost cost = stage.method().cost(stage, block);
  return {rounds(stage, task) * (cost.per_piece + real(tiles) * per_tile), task, cost.loops};
}

Estimate CostModel::estimate(const Stage& stage, const Extents& task) const {
  if (!stage.has_blocks()) return estimate(stage);
  find_typical_tile(stage);
  return with_blocks(stage, task, tile_cycles(stage, {}));
}

// From all rows down, shrinking the outer axes first.
Estimate CostModel::best_blocks(const Stage& stage, Index most_tasks) const {
  const int lane = stage.lane_axis;
  const double per_tile = tile_cycles(stage, {});
  const Shape along_lanes = task_extents(stage.tile_counts[lane], most_tasks);
  Estimate best;
  best.task.fill(1);
  Extents task{};
  std::ranges::copy(stage.tile_counts, task.begin());
  for (int axis = 0; axis < std::max(lane, 1); ++axis) {
    for (const Index extent : task_extents(stage.tile_counts[axis], most_tasks)) {
      task[axis] = extent;
      for (const Index lane_tiles : along_lanes) {
        task[lane] = lane_tiles;
        const Estimate next = with_blocks(stage, task, per_tile);
        if (next.cycles < best.cycles) best = next;
      }
    }
  }
  return best;
}

Estimate CostModel::estimate(const Stage& stage) const {
  find_typical_tile(stage);
  if (stage.has_blocks()) {
    const Estimate few = hurries_ ? best_blocks(stage, Index{2} * machine_.threads) : Estimate{};
    return few.cycles <= kCyclesWorthSearching ? few : best_blocks(stage, kMaxElements);
  }
  const int lane = stage.lane_axis;
  Estimate best;
  best.task.fill(1);
  Cost cost;
  if (stage.contraction) {
    Piece tile = piece(stage);
    for (int axis = 0; axis < stage.rank(); ++axis) tile.box[axis] = ranges(axis)[0];
    cost = stage.method().cost(stage, tile);
  }
  if (cost.shares_input) best.task[lane] = stage.tile_counts[lane];
  const double tiles = rounds(stage, best.task) * real(best.task[lane]);
  // A convolution's weights stream from memory beside the products: once if other layers have
  // pushed them out of the caches, and whenever they are used if no cache holds them.
  const Coefficients& k = *machine_.costs;
  const double used = tiles * cost.piece_weight_lines;
  const double distant =
      spilled(cost.all_weight_lines * kCellBytes, k.memory.weight_reach * kSharedCacheBytes);
  const double streamed =
      graph_[stage.steps[0].node].op == Op::linear
          ? 0
          : std::max(used * distant,
                     machine_.cold_weights ? std::min(used, cost.all_weight_lines) : 0);
  const bool is_shared = stage.count_tasks(best.task) > 1 && machine_.threads > 1;
  return {std::hypot(tiles * tile_cycles(stage, cost), streamed * k.memory.line) +
              cost.per_call / machine_.threads +
              (is_shared ? k.stage.team + crossing_cycles(stage) : 0),
          best.task, cost.loops};
}

}  // namespace tailfuse::cpu
