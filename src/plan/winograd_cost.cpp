#include <cmath>
#include <limits>

#include "plan/contraction_cost.h"

namespace tailfuse::plan {
namespace {

// The work on a box of outputs, for one block of input channels and one of output channels.
struct Counts {
  double rows = 1;
  double slices = 1;
  double indices = 1;  // Outputs along the direct axis,
  double taps = 1;     // and the taps of each.
  double points = 1;
  double products = 1;
  double phases = 1;
  double slots = 1;
  double positions = 1;
  double input_cells = 0;   // Read and written by the input transforms.
  double output_cells = 0;  // Likewise, for each row.
  double live_cells = 1;    // For each row, between the products and the last transform.
  double scatters = 1;
  Extents input{};
};

Counts count(const Stage& stage, const std::vector<WinogradAxis>& form,
             const std::array<Range, kMaxRank>& box) {
  Counts counts;
  double growth = 1;  // Of the input, by the transforms so far.
  double outputs = 1;
  for (int a = 0; a < stage.rank(); ++a) {
    if (a == stage.lane_axis) continue;
    const WinogradAxis& axis = form[a];
    const Sliding& sliding = stage.steps[0].sliding[a];
    counts.input[a] = sliding.input_range(box[a]).size();
    counts.slots *= real(weight_slots(axis, sliding));
    if (axis.direct) {
      counts.slices = real(counts.input[a]);
      counts.positions *= counts.slices;
      counts.indices = real(box[a].size());
      counts.taps = real(sliding.kernel) / real(sliding.tap_step());
      continue;
    }
    Range patches = axis.patches(box[a]);
    counts.rows =
        (counts.rows - 1) * real(patches.size() + axis.spare_patches()) + real(patches.size());
    counts.taps *= real(axis.chunks);
    patches.end += axis.spare_patches();
    const double inputs = real(axis.inputs(patches).size());

    counts.positions *= inputs;
    if (!axis.transformed()) continue;
    growth *= real(patches.size() * axis.points()) / inputs;
    counts.input_cells += 2 * growth;
    counts.points *= real(axis.points());
    counts.products *= real(axis.products());
    counts.phases *= real(axis.phases);
    counts.output_cells =
        counts.output_cells * real(axis.products()) + outputs * real(axis.products() + axis.span());
    counts.live_cells = outputs / (counts.phases / real(axis.phases)) * real(axis.points());
    counts.scatters = outputs * real(axis.phases);
    outputs *= real(axis.span());
  }
  counts.input_cells *= counts.positions;
  return counts;
}

double weight_lines(const Stage& stage, const Counts& counts) {
  return counts.slots *
         real(stage.contraction.value().depth * ceil_div(stage.domain[stage.lane_axis], kLanes));
}

double weight_transform_cycles(const Stage& stage, const Counts& counts, const Machine& machine) {
  const Contraction& contraction = stage.contraction.value();
  if (contraction.frozen) return 0;
  const double lines = weight_lines(stage, counts);
  return lines * (20 * real(kLanes) / machine.vector_width +
                  2.6 * spilled(lines * kCellBytes, kSharedCacheBytes) +
                  35 * real(contraction.taps) / counts.slots);
}

// The products and output transforms of one panel of a tile.
double panel_cycles(const Stage& stage, const Counts& counts, const Machine& machine,
                    double blocks) {
  const Contraction& contraction = stage.contraction.value();
  const double vectors = real(kLanes) / machine.vector_width;
  const double l2 = real(machine.l2_bytes);
  const double turns = std::ceil(counts.rows / real(contraction.patches_at_once));
  const double rows = counts.rows / turns;
  const double chunks =
      std::ceil(rows / std::min(12.0, std::floor(machine.accumulators / vectors / blocks)));
  const double depth = real(contraction.depth) * counts.taps;
  const double runs = real(ceil_div(contraction.depth, kLanes)) * counts.taps;

  // Two FMA units and two load units. Few sums leave them waiting.
  const double step = std::max(
      {rows * blocks * vectors / 2, (rows + chunks * (blocks * vectors + 1)) * 0.51, 3.6 * chunks});
  const double weight_bytes = weight_lines(stage, counts) * kCellBytes;
  const double per_weight = 0.21 * spilled(weight_bytes, real(machine.l1_bytes)) +
                            0.75 * spilled(weight_bytes, 0.4 * l2) +
                            2.4 * spilled(weight_bytes, 1.3 * kSharedCacheBytes);
  const double input_bytes = counts.points * runs * counts.rows * kCellBytes;
  const double per_input =
      0.55 * spilled(input_bytes, real(machine.l1_bytes)) + 0.52 * spilled(input_bytes, 0.9 * l2);
  const double per_point = depth * (1.12 * step + blocks * per_weight) + runs * rows * per_input +
                           chunks * (4.2 + 5.7 * runs);

  const double live_bytes = counts.live_cells * rows * blocks * kCellBytes;
  const double per_cell = 0.959 * vectors +
                          0.45 * spilled(live_bytes, 1.7 * real(machine.l1_bytes)) +
                          1.8 * spilled(live_bytes, 1.3 * l2);
  const double transforms = counts.output_cells * rows * blocks * per_cell +
                            counts.scatters * blocks * 74 + counts.products * 22;
  return counts.indices * turns * (counts.products * per_point + transforms);
}

// For a tile of so many blocks. A narrow panel costs more than its share, also in the last tile.
double product_cycles(const Stage& stage, const Counts& counts, const Machine& machine,
                      Index blocks) {
  const Contraction& contraction = stage.contraction.value();
  const Index at_once = contraction.blocks_at_once;
  const auto tile = [&](Index size) {
    const auto panels = [&](Index count, Index width) {
      return count == 0 || width == 0
                 ? 0
                 : real(count) * panel_cycles(stage, counts, machine, real(width));
    };
    return panels(size / at_once, at_once) + panels(1, size % at_once);
  };
  const Index all = ceil_div(contraction.group_channels, kLanes);
  return (real(all / blocks) * tile(blocks) + tile(all % blocks)) * real(blocks) / real(all);
}

}  // namespace

ContractionCost winograd_cost(const ContractionTile& tile, Stage& stage) {
  Contraction& contraction = stage.contraction.value();
  const Machine& machine = tile.machine;
  const int lane = stage.lane_axis;
  Counts counts = count(stage, contraction.winograd, tile.box);
  const Index groups = ceil_div(tile.box[lane].size(), contraction.group_channels);
  const Index blocks =
      ceil_div(std::min(tile.box[lane].size(), contraction.group_channels), kLanes);

  double products = std::numeric_limits<double>::infinity();
  std::pair<Index, Index> best;
  for (const Index patches : {12, 24, 48, 96}) {
    for (Index at_once = std::min(machine.panel_blocks, 2); at_once <= machine.panel_blocks;
         ++at_once) {
      contraction.patches_at_once = patches;
      contraction.blocks_at_once = at_once;
      if (const double cycles = product_cycles(stage, counts, machine, blocks); cycles < products) {
        products = cycles;
        best = {patches, at_once};
      }
      if (at_once >= blocks) break;
    }
    if (real(patches) >= counts.rows) break;
  }
  std::tie(contraction.patches_at_once, contraction.blocks_at_once) = best;

  const Index position_tiles = element_count(stage.tile_counts) / stage.tile_counts[lane];
  const bool shares_input = contraction.groups == 1 && position_tiles >= Index{2} * machine.threads;
  stage.task[lane] = shares_input ? stage.tile_counts[lane] : 1;
  counts.input[lane] = contraction.depth;
  const double depth_blocks = real(ceil_div(contraction.depth, kLanes));
  const double input_bytes =
      counts.points * counts.slices * counts.rows * depth_blocks * kCellBytes;
  const double input = tile.reading_cycles(counts.input) + 860 +
                       depth_blocks * (1100 + (1.4 * counts.positions + 0.64 * counts.input_cells) *
                                                  cycles_per_cell(input_bytes, machine));

  double outputs = real(blocks * groups);
  for (int a = 0; a < stage.rank(); ++a) outputs *= a == lane ? 1 : real(tile.box[a].size());
  return {.per_tile = real(groups) * (products + input / real(stage.task[lane]) + 2200) +
                      0.14 * outputs * cycles_per_cell(outputs * kCellBytes + input_bytes, machine),
          .per_call = weight_transform_cycles(stage, counts, machine) + 21000,
          .scratch_bytes = 2 * input_bytes,
          .tile_weight_lines = counts.slots * real(contraction.depth * blocks * groups) *
                               counts.indices *
                               std::ceil(counts.rows / real(contraction.patches_at_once)),
          .all_weight_lines = weight_lines(stage, counts)};
}

double rough_winograd_cycles(const Stage& stage, const std::vector<WinogradAxis>& form,
                             const Machine& machine) {
  std::array<Range, kMaxRank> whole{};
  for (int a = 0; a < stage.rank(); ++a) whole[a] = {0, stage.domain[a]};
  const Counts counts = count(stage, form, whole);
  const Contraction& contraction = stage.contraction.value();
  const double vectors = real(kLanes) / machine.vector_width;
  const double blocks = real(ceil_div(stage.domain[stage.lane_axis], kLanes));
  const double per_row =
      counts.products * real(contraction.depth) * counts.taps / 2 + counts.output_cells;
  return vectors *
             (counts.indices * counts.rows * blocks * per_row +
              counts.input_cells * real(contraction.groups * ceil_div(contraction.depth, kLanes))) +
         weight_transform_cycles(stage, counts, machine) + 4 * weight_lines(stage, counts);
}

}  // namespace tailfuse::plan
