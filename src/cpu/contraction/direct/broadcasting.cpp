#include "cpu/contraction/direct/broadcasting.h"

#include <cmath>

#include "cpu/contraction/direct/contractor.h"

namespace tailfuse::cpu::direct {

std::string direct_name(const Stage& stage) {
  Index phases = 1;
  for (const Sliding& axis : stage.steps[0].sliding)
    phases *= std::min(axis.tap_step(), axis.output);
  return concat("direct", phases > 1 ? concat(" in ", phases, " phases") : "", ", ");
}

Broadcasting::Broadcasting(const Contraction& layer) {
  if (layer.groups == 1 || layer.group_channels % kCell == 0) through = Through::adds_and_clamps;
  // A tile that ends within such a group would leave two narrow panels.
  if (layer.groups > 1 && layer.group_channels == Index{3} * kCell)
    grid[1].span = layer.group_channels;
  // A linear layer's rows often lie a power of two apart, which matters if they are read again.
  reads_in_place = !layer.is_linear || layer.group_channels <= Index{2} * kCell;
}

std::string Broadcasting::describe(const Stage& stage) const {
  return concat(direct_name(stage), stage.layer().depth_step, " input channels at a time");
}

Cost Broadcasting::cost(const Stage& stage, const Piece& tile) const {
  const Machine& machine = tile.machine;
  const auto& k = machine.costs->direct;
  const Contraction& layer = stage.layer();
  const int lane = stage.lane_axis;
  Work work{.channels = tile.box[lane].size()};
  double input_positions = 1;
  Extents input{};
  for (int axis = 0; axis < stage.rank(); ++axis) {
    if (axis == lane) continue;
    const Sliding& sliding = stage.steps[0].sliding[axis];
    const Range range = tile.box[axis];
    const Index period = sliding.mode == Sliding::Mode::transposed ? sliding.stride : 1;
    work.positions *= real(range.size());
    work.phases *= real(std::clamp<Index>(range.size(), 1, period));
    // Padding is not multiplied.
    const double missed = period > 1
                              ? 0
                              : real(sliding.padding * (sliding.padding + sliding.dilation)) /
                                    real(sliding.output * sliding.stride * sliding.dilation);
    work.taps *= std::max(real(sliding.kernel) - missed, 1.0) / real(period);
    input[axis] = sliding.input_range(range).size();
    input_positions *= real(input[axis]);
  }
  input[lane] = layer.depth_step;
  const double slabs = real(ceil_div(work.channels, kCell));
  const double groups = real(ceil_div(work.channels, layer.group_channels));
  work.depth_steps = real(ceil_div(layer.depth, layer.depth_step));
  work.panels = std::max(slabs, groups);
  double cycles = product_cycles(stage, work, machine) + k.tile;

  const Index lane_tiles = stage.tile_counts[lane];
  const Index position_tiles = element_count(stage.tile_counts) / lane_tiles;
  const double weight_lines = real(packed_depth(layer.depth) * layer.taps);
  const double all_lines = weight_lines * real(ceil_div(stage.domain[lane], kCell));
  const double distant = spilled(all_lines * kCellBytes, kSharedCacheBytes);
  const double l2 = real(machine.l2_bytes);
  // Packing ahead writes the weights to memory and reads them back, which pays only with reuse.
  const double by_tile =
      k.pack * machine.vectors_per_cell() * channels_per_term + k.pack_distant * distant;
  const double ahead = layer.frozen ? 0 : by_tile + k.write_distant * distant;
  const double reading =
      k.read + k.read_past_l2 * spilled(all_lines * kCellBytes, l2 / 2) + k.read_distant * distant;
  const bool packs_ahead =
      layer.frozen || (position_tiles > 1 && reading + ahead / real(position_tiles) < by_tile);
  cycles += slabs * weight_lines * (packs_ahead ? reading : by_tile);

  const bool keeps_input = work.depth_steps == 1 && layer.groups == 1;
  const bool shares_input = keeps_input && position_tiles >= Index{4} * machine.threads;
  cycles += tile.reading_cycles(input) * (layer.in_place.empty() ? 1 : k.in_place) * groups *
            work.depth_steps / (keeps_input ? tiles_per_packing(stage, machine) : 1);
  // Each panel reads the packed input again. That is hidden behind the products while it is near.
  const double packed_bytes =
      input_positions * real(packed_depth(layer.depth_step)) * sizeof(float);
  cycles += work.panels * work.depth_steps * packed_bytes / kCellBytes * k.reread *
            spilled(packed_bytes, k.l2_reach * l2);
  return {.per_piece = cycles,
          .per_call = packs_ahead ? all_lines * ahead : 0,
          .scratch_bytes = packed_bytes,
          .piece_weight_lines = slabs * weight_lines,
          .all_weight_lines = all_lines,
          .shares_input = shares_input,
          .loops = {.packs_ahead = packs_ahead}};
}

bool Broadcasting::packs(const Stage& stage) const {
  return stage.layer().frozen || !steps_through_depth || stage.layer().loops.packs_ahead;
}

std::unique_ptr<Contractor> Broadcasting::contractor(const TileLayout& layout, const Stage& stage,
                                                     const ContractionOperands& operands) const {
  return std::make_unique<DirectContractor>(layout, stage, operands, operands.packed);
}

// Two FMA units. Few rows leave them waiting, and so does a narrow panel where vectors are wide.
double Broadcasting::product_cycles(const Stage& stage, const Work& work,
                                    const Machine& machine) const {
  const auto& k = machine.costs->direct;
  const double vectors = machine.vectors_per_cell();
  const double slabs = real(ceil_div(work.channels, kCell));
  const double rows = std::max(work.positions / work.phases, 1.0);
  const double narrow =
      1 +
      k.narrow_panel * (std::ceil(slabs / machine.panel_slabs) * machine.panel_slabs / slabs - 1);
  const double products = work.panels * work.taps * real(packed_depth(stage.layer().depth)) *
                          work.phases * std::max(rows + k.extra_rows, k.least_rows);
  return k.slowdown * products * narrow * vectors / 2 +
         work.phases * work.panels * work.depth_steps * (k.call + k.finish * rows * vectors);
}

}  // namespace tailfuse::cpu::direct
