#include "plan/cost.h"

#include <cmath>

#include "plan/contraction_cost.h"
#include "plan/placement.h"

namespace tailfuse::plan {
namespace {

constexpr double kCyclesPerStep = 500;
constexpr double kCyclesPerTeam = 8000;  // To start the threads, and to wait for them.
constexpr double kScratchBytes = 48 << 20;
constexpr double kScratchBytesEach = 4 << 20;

// For one cell.
double arithmetic_cycles(const ir::Node& node, const Machine& machine) {
  return ir::info(node.op).cost * real(kLanes) / machine.vector_width * 0.56;
}

// Some ways to share `tiles` evenly among tasks.
Shape task_extents(Index tiles) {
  Shape extents;
  for (Index tasks = 1; extents.empty() || extents.back() > 1;
       tasks += std::max<Index>(1, tasks / 4 * 2)) {
    if (const Index extent = ceil_div(tiles, tasks); !contains(extents, extent))
      extents.push_back(extent);
  }
  return extents;
}

}  // namespace

CostModel::CostModel(const Plan& plan, const Stage& stage, const Machine& machine)
    : graph_(plan.graph), machine_(machine), ranges_(stage.rank()) {
  for (const Step& step : stage.steps) {
    const bool moves = (step.action == Action::load && !step.kept) || (step.stored && !step.open);
    strides_.push_back(moves ? strides_in(plan, stage, step.node) : Shape{});
  }
  if (stage.head.source >= 0) input_strides_ = plan.placements[stage.head.source].strides;
  if (stage.steps[0].action == Action::gather && strides_[0].empty()) strides_[0] = input_strides_;
  for (const ir::Id id : stage.head.nodes)
    head_cycles_ += std::max(1.5, arithmetic_cycles(graph_[id], machine));
}

double CostModel::cells(const Stage& stage, int step) const {
  double count = 1;
  for (int axis = 0; axis < stage.rank(); ++axis) {
    const Index size = ranges_[axis][step].size();
    count *= real(axis == stage.lane_axis ? ceil_div(size, kLanes) : size);
  }
  return count;
}

double CostModel::tail_cycles(const Stage& stage, double& scratch_bytes) const {
  std::vector<double> slot_cells(stage.slots);
  for (int s = 0; s < length(stage.steps); ++s) {
    double& most = slot_cells[stage.steps[s].slot];
    most = std::max(most, cells(stage, s));
  }
  double footprint = 0;
  for (const double count : slot_cells) footprint += count * kCellBytes;
  scratch_bytes += footprint;
  const double pass = cycles_per_cell(footprint, machine_);

  double cycles = 0;
  for (int s = 0; s < length(stage.steps); ++s) {
    const Step& step = stage.steps[s];
    cycles += kCyclesPerStep;
    if (step.kept) continue;
    const bool folds = step.action == Action::reduce || step.action == Action::window;
    const double arithmetic = arithmetic_cycles(graph_[step.node], machine_);
    cycles += cells(stage, folds ? step.operands[0] : s) * std::max(pass, arithmetic);
    if (step.open) cycles += cells(stage, s) * kLanes * 20;  // Merging partial results.
    if (strides_[s].empty()) continue;
    Extents extents{};
    for (int axis = 0; axis < stage.rank(); ++axis) extents[axis] = ranges_[axis][s].size();
    cycles += transfer_cycles(extents, strides_[s], real(element_count(step.domain)));
  }
  return cycles;
}

void CostModel::evaluate(Stage& stage) {
  for (int axis = 0; axis < stage.rank(); ++axis) {
    // A tile from the middle has halos on both sides, and is not the short last one.
    needed_ranges(graph_, stage, axis, (stage.tile_counts[axis] - 1) / 2, ranges_[axis]);
  }
  double scratch = 0;
  ContractionCost cost;
  if (stage.contraction && !stage.has_blocks()) {
    ContractionTile tile{machine_, input_strides_,
                         real(element_count(graph_[stage.head.source].shape)), head_cycles_};
    for (int axis = 0; axis < stage.rank(); ++axis) tile.box[axis] = ranges_[axis][0];
    cost = stage.contraction->lanes == Lanes::groups ? lanewise_cost(tile, stage)
           : stage.contraction->winograd.empty()     ? direct_cost(tile, stage)
                                                     : winograd_cost(tile, stage);
  }
  tile_cycles_ = cost.per_tile + tail_cycles(stage, scratch);
  // Past its share of scratch memory, a tile is taken only if no other will do.
  scratch += cost.scratch_bytes;
  tile_cycles_ *=
      std::max(1.0, scratch / std::min(kScratchBytesEach, kScratchBytes / machine_.threads));
  const double tiles = rounds(stage) * real(element_count(stage.task));
  // A convolution's weights stream from memory beside the products: once if other layers have
  // pushed them out of the caches, and whenever they are used if no cache holds them.
  const double used = tiles * cost.tile_weight_lines;
  const double streamed =
      graph_[stage.steps[0].node].op == ir::Op::linear
          ? 0
          : std::max(used * spilled(cost.all_weight_lines * kCellBytes, 2 * kSharedCacheBytes),
                     machine_.cold_weights ? std::min(used, cost.all_weight_lines) : 0);
  stage.cycles = std::hypot(tiles * tile_cycles_, streamed * kCyclesPerMemoryLine) +
                 cost.per_call / machine_.threads +
                 (stage.task_count() > 1 && machine_.threads > 1 ? kCyclesPerTeam : 0);
}

double CostModel::rounds(const Stage& stage) const {
  // The last task on each axis may be short.
  double filled = 1;
  Index full_tasks = 1;
  for (int axis = 0; axis < stage.rank(); ++axis) {
    const Index covered = stage.tile[axis] * round_up(stage.tile_counts[axis], stage.task[axis]);
    Index needed =
        axis == stage.lane_axis ? round_up(stage.domain[axis], kLanes) : stage.domain[axis];
    if (stage.contraction && !stage.contraction->winograd.empty()) {
      const WinogradAxis& cut = stage.contraction->winograd[axis];
      needed = cut.patches({0, needed}).size() / cut.dilation * cut.span();
    }
    filled *= std::min(1.0, real(needed) / real(covered));
    full_tasks *= std::clamp<Index>(needed / (stage.tile[axis] * stage.task[axis]), 1,
                                    ceil_div(stage.tile_counts[axis], stage.task[axis]));
  }
  // Threads never finish together: on average, a part of a task is spent waiting.
  const double waiting = machine_.threads == 1                    ? 0
                         : stage.task_count() == machine_.threads ? 0.1
                                                                  : 0.16;
  return std::max(real(ceil_div(full_tasks, machine_.threads)),
                  filled * real(ceil_div(stage.task_count(), machine_.threads))) +
         waiting;
}

void CostModel::choose_block(Stage& stage) const {
  Contraction& contraction = stage.contraction.value();
  const int lane = stage.lane_axis;
  Shape best = stage.task;
  stage.cycles = INFINITY;
  // From all rows down, shrinking the outer axes first.
  stage.task = stage.tile_counts;
  for (int axis = 0; axis < std::max(lane, 1); ++axis) {
    for (const Index extent : task_extents(stage.tile_counts[axis])) {
      stage.task[axis] = extent;
      const auto size = [&](int a) {
        return std::min(stage.task[a] * stage.tile[a], stage.domain[a]);
      };
      Index rows = 1;
      for (int a = 0; a < lane; ++a) rows *= size(a);
      for (const Index lane_tiles : task_extents(stage.tile_counts[lane])) {
        stage.task[lane] = lane_tiles;
        const double cycles =
            rounds(stage) * (block_cycles(contraction, rows, size(lane), machine_) +
                             real(element_count(stage.task)) * tile_cycles_);
        if (cycles >= stage.cycles) continue;
        stage.cycles = cycles;
        best = stage.task;
        contraction.sweep_depth = sweep_depth(contraction, rows, machine_);
      }
    }
  }
  stage.task = best;
}

}  // namespace tailfuse::plan
