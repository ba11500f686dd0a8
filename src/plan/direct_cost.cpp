#include <cmath>

#include "plan/contraction_cost.h"

namespace tailfuse::plan {

ContractionCost direct_cost(const ContractionTile& tile, Stage& stage) {
  const Machine& machine = tile.machine;
  Contraction& contraction = stage.contraction.value();
  const int lane = stage.lane_axis;
  double positions = 1;
  double input_positions = 1;
  double phases = 1;
  double taps = 1;
  Extents input{};
  for (int axis = 0; axis < stage.rank(); ++axis) {
    if (axis == lane) continue;
    const Sliding& sliding = stage.steps[0].sliding[axis];
    const Range range = tile.box[axis];
    const Index period = sliding.mode == Sliding::Mode::transposed ? sliding.stride : 1;
    positions *= real(range.size());
    phases *= real(std::clamp<Index>(range.size(), 1, period));
    // Padding is not multiplied.
    const double missed = period > 1 ? 0
                                     : real(sliding.padding * (sliding.padding + 1)) /
                                           real(sliding.output * sliding.stride * sliding.dilation);
    taps *= std::max(real(sliding.kernel) - missed, 1.0) / real(period);
    input[axis] = sliding.input_range(range).size();
    input_positions *= real(input[axis]);
  }
  input[lane] = contraction.depth_block;
  const Index channels = tile.box[lane].size();
  const double vectors = real(kLanes) / machine.vector_width;
  const double blocks = real(ceil_div(channels, kLanes));
  const double groups = real(ceil_div(channels, contraction.group_channels));
  const double depth_blocks = real(ceil_div(contraction.depth, contraction.depth_block));
  const double panels = std::max(blocks, groups);

  // Two FMA units. Few rows leave them waiting, and so does a narrow panel where vectors are wide.
  const double rows = std::max(positions / phases, 1.0);
  const double narrow =
      1 + 0.063 * (std::ceil(blocks / machine.panel_blocks) * machine.panel_blocks / blocks - 1);
  const double products =
      panels * taps * real(contraction.depth) * phases * std::max(rows + 0.4, 1.9);
  double cycles = 1.15 * products * narrow * vectors / 2 +
                  phases * panels * depth_blocks * (42 + 0.47 * rows * vectors) + 880;

  if (contraction.lanes == Lanes::inputs) {
    // Where the depth is no whole number of cells, a row of taps is still one run.
    const Sliding& last = stage.steps[0].sliding.back();
    const Index run = last.mode == Sliding::Mode::forward && last.dilation == 1 ? last.kernel : 1;
    const double loads =
        taps / real(run) * real(ceil_div(run * contraction.depth, machine.vector_width));
    cycles = positions * (loads * (0.9 + 0.3 * real(channels)) + 2 + 3 * real(channels)) +
             100 * phases + 880;
  }

  const Index lane_tiles = stage.tile_counts[lane];
  const Index position_tiles = element_count(stage.tile_counts) / lane_tiles;
  const double weight_lines = real(contraction.depth * contraction.taps);
  const double all_lines = weight_lines * real(ceil_div(stage.domain[lane], kLanes));
  const double distant = spilled(all_lines * kCellBytes, kSharedCacheBytes);
  // Packing ahead writes the weights to memory and reads them back, which pays only with reuse.
  const double packing = 8.2 * vectors + 14 * distant;
  const double packing_ahead = contraction.frozen ? 0 : packing + 12 * distant;
  const double reading =
      0.29 + 1.8 * spilled(all_lines * kCellBytes, real(machine.l2_bytes) / 2) + 8.8 * distant;
  contraction.packs_ahead =
      contraction.frozen ||
      (position_tiles > 1 && reading + packing_ahead / real(position_tiles) < packing);
  cycles += blocks * weight_lines * (contraction.packs_ahead ? reading : packing);

  const bool shares_input =
      depth_blocks == 1 && contraction.groups == 1 && position_tiles >= Index{4} * machine.threads;
  stage.task[lane] = shares_input ? lane_tiles : 1;
  cycles += tile.reading_cycles(input) * (contraction.in_place.empty() ? 1 : 0.5) * groups *
            depth_blocks / real(stage.task[lane]);
  // Each panel reads the packed input again. That is hidden behind the products while it is near.
  const double packed_bytes = input_positions * real(contraction.depth_block) * sizeof(float);
  cycles += panels * depth_blocks * packed_bytes / kCellBytes * 0.54 *
            spilled(packed_bytes, 0.932 * real(machine.l2_bytes));
  return {.per_tile = cycles,
          .per_call = contraction.packs_ahead ? all_lines * packing_ahead : 0,
          .scratch_bytes = packed_bytes,
          .tile_weight_lines = blocks * weight_lines,
          .all_weight_lines = all_lines};
}

ContractionCost lanewise_cost(const ContractionTile& tile, Stage& stage) {
  const Contraction& contraction = stage.contraction.value();
  const int lane = stage.lane_axis;
  const double blocks = real(ceil_div(tile.box[lane].size(), kLanes));
  double outputs = blocks;
  double inputs = blocks * real(contraction.depth);
  double terms = real(contraction.depth);
  Extents input{};
  for (int axis = 0; axis < stage.rank(); ++axis) {
    if (axis == lane) continue;
    const Sliding& sliding = stage.steps[0].sliding[axis];
    input[axis] = sliding.input_range(tile.box[axis]).size();
    outputs *= real(tile.box[axis].size());
    inputs *= real(input[axis]);
    terms *= real(sliding.kernel) / real(sliding.tap_step());
  }
  input[lane] = ceil_div(tile.box[lane].size(), contraction.group_channels) * contraction.depth;
  // Each multiply-add needs a load.
  const double vectors = real(kLanes) / tile.machine.vector_width;
  const double bytes = inputs * kCellBytes;
  const double spreading = contraction.depth * contraction.group_channels > 1 ? 8 : 0;
  return {.per_tile = outputs * (terms + 2) * vectors * 0.8 + tile.reading_cycles(input) +
                      inputs * (spreading + cycles_per_cell(bytes, tile.machine)) + 1500,
          .scratch_bytes = bytes};
}

}  // namespace tailfuse::plan
