#include "plan/cost.h"

#include <array>
#include <cmath>

#include "plan/placement.h"

namespace tailfuse::plan {
namespace {

constexpr double kCellBytes = kLanes * sizeof(float);
constexpr double kCyclesPerStep = 250;
constexpr double kCyclesPerFill = 2000;  // Setting up a contraction's tile.
constexpr double kCyclesPerKernelCall = 60;
constexpr double kCyclesPerMemoryLine = 16;
constexpr double kCyclesPerMemoryRun = 200;  // Until the prefetcher catches on.
constexpr double kSharedCacheBytes = 8 << 20;
constexpr double kScratchBytes = 48 << 20;
constexpr double kScratchBytesEach = 4 << 20;
constexpr double kRowsToHideLatency = 4.5;

double real(Index value) { return static_cast<double>(value); }

// For moving a box of `extents` to or from a tensor.
double transfer_cycles(const std::array<Index, kMaxRank>& extents, const Shape& strides) {
  double floats = 1;
  Index run = 1;
  for (int axis = 0; axis < length(strides); ++axis) floats *= real(extents[axis]);
  for (bool grew = true; grew;) {
    grew = false;
    for (int axis = 0; axis < length(strides); ++axis) {
      if (strides[axis] != run || extents[axis] <= 1) continue;
      run *= extents[axis];
      grew = true;
    }
  }
  return floats / kLanes * kCyclesPerMemoryLine + floats / real(run) * kCyclesPerMemoryRun;
}

}  // namespace

CostModel::CostModel(const Plan& plan, const Stage& stage, const Machine& machine)
    : graph_(plan.graph), machine_(machine), ranges_(stage.rank()) {
  for (const Step& step : stage.steps) {
    const bool moves = (step.action == Action::load && !step.kept) || (step.stored && !step.open);
    strides_.push_back(moves ? strides_in(plan, stage, step.node) : Shape{});
  }
  if (stage.contraction)
    input_strides_ = plan.placements[graph_[stage.steps[0].node].operands[0]].strides;
}

double CostModel::memory_cycles(double floats, const Machine& machine) {
  return floats / kLanes * kCyclesPerMemoryLine / machine.threads;
}

double CostModel::cells(const Stage& stage, int step) const {
  double count = 1;
  for (int axis = 0; axis < stage.rank(); ++axis) {
    const Index size = ranges_[axis][step].size();
    count *= real(axis == stage.lane_axis ? ceil_div(size, kLanes) : size);
  }
  return count;
}

// For one pass over a tile, by the cache that the tile fits.
double CostModel::cycles_per_cell(double footprint) const {
  const auto spilled = [&](double capacity) {
    return std::clamp(footprint / capacity - 0.5, 0.0, 1.0);
  };
  return 2 + 1 * spilled(real(machine_.l1_bytes)) + 4 * spilled(real(machine_.l2_bytes) / 2) +
         kCyclesPerMemoryLine * spilled(2 * real(machine_.l2_bytes));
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
  const double pass = cycles_per_cell(footprint);

  double cycles = 0;
  for (int s = 0; s < length(stage.steps); ++s) {
    const Step& step = stage.steps[s];
    cycles += kCyclesPerStep;
    if (step.kept) continue;
    const bool folds = step.action == Action::reduce || step.action == Action::window;
    const double arithmetic =
        ir::info(graph_[step.node].op).cost * real(kLanes) / machine_.vector_width / 3;
    cycles += cells(stage, folds ? step.operands[0] : s) * std::max(pass, arithmetic);
    if (step.open) cycles += cells(stage, s) * kLanes * 8;  // Merging partial results.
    if (strides_[s].empty()) continue;
    std::array<Index, kMaxRank> extents{};
    for (int axis = 0; axis < stage.rank(); ++axis) extents[axis] = ranges_[axis][s].size();
    cycles += transfer_cycles(extents, strides_[s]);
  }
  return cycles;
}

double CostModel::contraction_cycles(Stage& stage, double& scratch_bytes) const {
  Contraction& contraction = stage.contraction.value();
  const Step& step = stage.steps[0];
  const int lane = stage.lane_axis;
  double positions = 1;
  double input_positions = 1;
  double phases = 1;
  double taps = 1;
  std::array<Index, kMaxRank> input{};
  for (int axis = 0; axis < stage.rank(); ++axis) {
    if (axis == lane) continue;
    const Sliding& sliding = step.sliding[axis];
    const Range range = ranges_[axis][0];
    const Index period = sliding.mode == Sliding::Mode::transposed ? sliding.stride : 1;
    positions *= real(range.size());
    phases *= real(std::clamp<Index>(range.size(), 1, period));
    taps *= real(sliding.kernel) / real(period);
    input[axis] = sliding.input_range(range).size();
    input_positions *= real(input[axis]);
  }
  input[lane] = contraction.depth_block;
  const Index channels = ranges_[lane][0].size();
  const double blocks = real(ceil_div(channels, kLanes));
  const double groups = real(ceil_div(channels, contraction.group_channels));
  const double depth_blocks = real(ceil_div(contraction.depth, contraction.depth_block));
  const double panels = std::max(blocks, groups);

  // Two FMA units. Few rows leave them waiting, and so does a narrow panel where vectors are wide.
  const double rows = std::max(positions / phases, 1.0);
  const double narrow =
      1 + 0.1 * (std::ceil(blocks / machine_.panel_blocks) * machine_.panel_blocks / blocks - 1);
  const double products =
      panels * taps * real(contraction.depth) * phases * std::max(rows + 0.5, kRowsToHideLatency);
  double cycles = products * narrow * kLanes / (2.0 * machine_.vector_width) +
                  phases * panels * depth_blocks * kCyclesPerKernelCall + kCyclesPerFill;

  const Index lane_tiles = stage.tile_counts[lane];
  const Index position_tiles = element_count(stage.tile_counts) / lane_tiles;
  const double weight_lines = real(contraction.depth * contraction.taps);
  const double weight_bytes =
      weight_lines * real(ceil_div(stage.domain[lane], kLanes)) * kCellBytes;
  const bool weights_cached = weight_bytes <= kSharedCacheBytes;
  // Packing ahead writes the weights to memory and reads them back, which pays only with reuse.
  contraction.packs_ahead = position_tiles > (weights_cached ? 1 : 3);
  double per_line = weights_cached ? 4 : kCyclesPerMemoryLine;
  if (weight_bytes <= real(machine_.l2_bytes) / 2) per_line = 0.5;
  const double packing = 2 * kCyclesPerMemoryLine;
  per_line = contraction.packs_ahead ? per_line + 1.5 * packing / real(position_tiles) : packing;
  cycles += blocks * weight_lines * per_line;

  const bool shares_input =
      depth_blocks == 1 && contraction.groups == 1 && position_tiles >= Index{4} * machine_.threads;
  stage.tiles_per_task = shares_input ? lane_tiles : 1;
  cycles +=
      transfer_cycles(input, input_strides_) * groups * depth_blocks / real(stage.tiles_per_task);
  // Each panel reads the packed input again. That is hidden behind the products while it is near.
  const double packed_bytes = input_positions * real(contraction.depth_block) * sizeof(float);
  const double distant = std::max(cycles_per_cell(packed_bytes) - 3, 0.0) / 4;
  cycles += panels * depth_blocks * packed_bytes / kCellBytes * distant;
  scratch_bytes += packed_bytes;
  return cycles;
}

void CostModel::evaluate(Stage& stage) {
  for (int axis = 0; axis < stage.rank(); ++axis) {
    // A tile from the middle has halos on both sides, and is not the short last one.
    needed_ranges(graph_, stage, axis, (stage.tile_counts[axis] - 1) / 2, ranges_[axis]);
  }
  double scratch = 0;
  double tile = tail_cycles(stage, scratch);
  if (stage.contraction) tile += contraction_cycles(stage, scratch);
  // Past its share of scratch memory, a tile is taken only if no other will do.
  tile *= std::max(1.0, scratch / std::min(kScratchBytesEach, kScratchBytes / machine_.threads));
  const Index tasks = element_count(stage.tile_counts) / stage.tiles_per_task;
  // The last tile on each axis may be short.
  double filled = 1;
  for (int axis = 0; axis < stage.rank(); ++axis) {
    filled *=
        std::min(1.0, real(stage.domain[axis]) / real(stage.tile[axis] * stage.tile_counts[axis]));
  }
  // Threads never finish together: on average, a part of a task is spent waiting.
  const double rounds = std::max(1.0, filled * real(ceil_div(tasks, machine_.threads))) +
                        (machine_.threads > 1 ? 0.25 : 0);
  stage.cycles = rounds * real(stage.tiles_per_task) * tile;
}

}  // namespace tailfuse::plan
