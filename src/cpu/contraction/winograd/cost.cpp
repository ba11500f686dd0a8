#include <cmath>

#include "cpu/contraction/paired/inside.h"
#include "cpu/contraction/winograd/algorithm.h"
#include "cpu/contraction/winograd/kernels.h"
#include "cpu/contraction/winograd/patch_grid.h"

namespace tailfuse::cpu::winograd {
namespace {

constexpr double kMostOwnWeightBytes = 4 << 20;

// The work on a box of outputs, for one slab of input channels and one of output channels.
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
  double samples = 1;       // That share cells. All else is for one of them.
  Extents input{};
  bool pairs = false;
};

Counts count(const Stage& stage, const Winograd& method, Box box) {
  const Form& form = method.form();
  Counts counts{.pairs = method.pairs()};
  if (const Index samples = samples_in_cell(stage.layer(), box); samples > 1) {
    counts.samples = real(samples);
    box[0].end = box[0].begin + 1;
  }
  double growth = 1;  // Of the input, by the transforms so far.
  double outputs = 1;
  double pooled = 1;
  for (int a = 0; a < stage.rank(); ++a) {
    if (a == stage.lane_axis) continue;
    const Cut& axis = form[a];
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
    outputs *= real(axis.span());
    pooled *= real(method.window()[a]);
  }
  counts.input_cells *= counts.positions;
  if (method.pools) counts.output_cells -= outputs * (1 - 1 / pooled);
  return counts;
}

double weight_lines(const Stage& stage, const Counts& counts) {
  return counts.slots * real(stage.layer().depth * ceil_div(stage.domain[stage.lane_axis], kCell));
}

// For so many lines of transformed weights, which are written at once.
double transform_cycles(const Stage& stage, const Counts& counts, const Machine& machine,
                        double lines) {
  const auto& k = machine.costs->patches;
  return lines * ((k.transform + (counts.pairs ? machine.costs->inner_pairs.column : 0)) *
                      machine.vectors_per_cell() +
                  k.transform_past_l2 * spilled(lines * kCellBytes, real(machine.l2_bytes) / 2) +
                  k.transform_distant * spilled(lines * kCellBytes, kSharedCacheBytes) +
                  k.transform_tap * real(stage.layer().taps) / counts.slots);
}

// Before any tile.
double packing_cycles(const Stage& stage, const Counts& counts, const Machine& machine,
                      bool packs_ahead) {
  if (stage.layer().frozen) return 0;
  const auto& k = machine.costs->patches;
  const double lines = weight_lines(stage, counts);
  return lines * k.gain_tap * real(stage.layer().taps) / counts.slots +
         (packs_ahead ? lines * k.shared_weight + transform_cycles(stage, counts, machine, lines)
                      : 0);
}

// The products and output transforms of one panel of a tile.
double panel_cycles(const Stage& stage, const Counts& counts, const Machine& machine, Index patches,
                    double slabs) {
  const Contraction& contraction = stage.layer();
  const double vectors = machine.vectors_per_cell();
  const auto& k = machine.costs->patches;
  const double l2 = real(machine.l2_bytes);
  const double turns = std::ceil(counts.rows / real(patches));
  const double rows = counts.rows / turns;
  const double chunks = std::ceil(
      rows / std::min<double>(kMostCellRows, std::floor(machine.accumulators / vectors / slabs)));
  const double depth = real(contraction.depth) * counts.taps;
  const double runs = real(ceil_div(contraction.depth, kCell)) * counts.taps;

  // Two FMA units and two load units. Few sums leave them waiting.
  const double step =
      std::max({rows * slabs * vectors / 2, (rows + chunks * (slabs * vectors + 1)) * k.load,
                k.latency * chunks});
  const double weight_bytes = weight_lines(stage, counts) * kCellBytes;
  const double per_weight =
      k.weight_past_l1 * spilled(weight_bytes, real(machine.l1_bytes)) +
      k.weight_past_l2 * spilled(weight_bytes, k.weight_l2_reach * l2) +
      k.weight_distant * spilled(weight_bytes, k.weight_shared_reach * kSharedCacheBytes);
  const double input_bytes = counts.points * runs * counts.rows * kCellBytes;
  const double per_input = k.input_past_l1 * spilled(input_bytes, real(machine.l1_bytes)) +
                           k.input_past_l2 * spilled(input_bytes, k.input_l2_reach * l2);
  const double timed_terms = std::max(depth, k.least_run * runs);
  const double products =
      counts.pairs
          ? k.slowdown * counts.taps * paired::cell_cycles(machine, rows, contraction.depth)
          : timed_terms * k.slowdown * step + chunks * (k.chunk + k.run * runs);
  const double per_point = products + depth * slabs * per_weight + runs * rows * per_input;

  const double live_bytes = counts.live_cells * rows * slabs * kCellBytes;
  const double per_cell =
      k.output * vectors +
      k.output_past_l1 * spilled(live_bytes, k.output_l1_reach * real(machine.l1_bytes)) +
      k.output_past_l2 * spilled(live_bytes, k.output_l2_reach * l2);
  const double transforms = counts.output_cells * rows * slabs * per_cell +
                            counts.phases * k.scatter + counts.products * k.product;
  return counts.samples * counts.indices * turns * (counts.products * per_point + transforms);
}

// For a tile of so many slabs. A narrow panel costs more than its share, also in the last tile.
double product_cycles(const Stage& stage, const Counts& counts, const Machine& machine,
                      const Loops& loops, Index slabs) {
  const Index at_once = loops.slabs;
  const auto tile = [&](Index size) {
    const auto panels = [&](Index count, Index width) {
      return count == 0 || width == 0
                 ? 0
                 : real(count) * panel_cycles(stage, counts, machine, loops.rows, real(width));
    };
    return panels(size / at_once, at_once) + panels(1, size % at_once);
  };
  const Index all = ceil_div(stage.layer().group_channels, kCell);
  return (real(all / slabs) * tile(slabs) + tile(all % slabs)) * real(slabs) / real(all);
}

}  // namespace

Cost Winograd::cost(const Stage& stage, const Piece& tile) const {
  const Contraction& contraction = stage.layer();
  const Machine& machine = tile.machine;
  const auto& k = machine.costs->patches;
  const int lane = stage.lane_axis;
  Counts counts = count(stage, *this, tile.box);
  const Index groups = ceil_div(tile.box[lane].size(), contraction.group_channels);
  const Index slabs = ceil_div(std::min(tile.box[lane].size(), contraction.group_channels), kCell);

  double products = INFINITY;
  Loops best;
  const Index widest = pairs_ ? paired::slabs_at_once(machine.vector_width) : machine.panel_slabs;
  const Index unit = pairs_ ? 10 : 12;  // Whole chunks of rows.
  for (const Index patches : {unit, 2 * unit, 4 * unit, 8 * unit}) {
    for (Index at_once = std::min<Index>(widest, 2); at_once <= widest; ++at_once) {
      const Loops loops{.rows = patches, .slabs = at_once};
      if (const double cycles = product_cycles(stage, counts, machine, loops, slabs);
          cycles < products) {
        products = cycles;
        best = loops;
      }
      if (at_once >= slabs) break;
    }
    if (real(patches) >= counts.rows) break;
  }

  // Unless it is pooled, the tile would push such a turn out of L1.
  if (has_squares_ && pools && !pairs_ && contraction.depth <= kCell && stage.rank() == 4)
    best = {.rows = kShortTurn, .slabs = kShortTurnSlabs};

  const Index position_tiles = element_count(stage.tile_counts) / stage.tile_counts[lane];
  const bool shares_input = contraction.groups == 1 && position_tiles >= Index{2} * machine.threads;
  counts.input[0] = tile.box[0].size();
  counts.input[lane] = contraction.depth;
  const double depth_steps = real(ceil_div(contraction.depth, kCell));
  const double input_bytes = counts.points * counts.slices * counts.rows * depth_steps * kCellBytes;
  const double equalising =
      pairs_ ? counts.points * counts.slices *
                   paired::equalising_cycles(machine, counts.rows, contraction.depth)
             : 0;
  const double input = tile.reading_cycles(counts.input) + k.input + equalising +
                       depth_steps * (k.input_slab + (k.pack_passes * counts.positions +
                                                      k.transform_passes * counts.input_cells) *
                                                         cycles_per_cell(input_bytes, machine));

  double outputs = real(slabs * groups);
  for (int a = 0; a < stage.rank(); ++a)
    outputs *= a == lane ? 1 : real(tile.box[a].size()) / real(window_[a]);
  // A thread keeps the weights that it has packed, while its tiles have the same channels.
  const double own_lines = counts.slots * real(contraction.depth * slabs);
  const double own_tiles = std::ceil(real(element_count(stage.tile_counts)) / machine.threads);
  const double by_tile = real(groups) * transform_cycles(stage, counts, machine, own_lines) /
                         (stage.tile_counts[lane] == 1 && groups == 1 ? own_tiles : 1);
  const double ahead = packing_cycles(stage, counts, machine, true);
  const double gains = packing_cycles(stage, counts, machine, false);
  best.packs_ahead = !may_pack_by_tile || own_lines * kCellBytes > kMostOwnWeightBytes ||
                     ahead < gains + by_tile * own_tiles * machine.threads;
  return {
      .per_piece =
          (best.packs_ahead ? 0 : by_tile) +
          real(groups) *
              (products +
               input / (contraction.groups == 1 ? tiles_per_packing(stage, machine) : 1) +
               k.group) +
          k.output_passes * outputs * cycles_per_cell(outputs * kCellBytes + input_bytes, machine),
      .per_call = (best.packs_ahead ? ahead : gains) + k.call,
      .scratch_bytes = 2 * input_bytes + (best.packs_ahead ? 0 : own_lines * kCellBytes),
      .piece_weight_lines = counts.slots * real(contraction.depth * slabs * groups) *
                            counts.samples * counts.indices *
                            std::ceil(counts.rows / real(best.rows)),
      .all_weight_lines = best.packs_ahead ? weight_lines(stage, counts) : 0,
      .shares_input = shares_input,
      .loops = best};
}

double Winograd::rough_cycles(const Stage& stage, const Machine& machine) const {
  Box whole{};
  for (int a = 0; a < stage.rank(); ++a) whole[a] = {0, stage.domain[a]};
  const Counts counts = count(stage, *this, whole);
  const Contraction& contraction = stage.layer();
  const double vectors = machine.vectors_per_cell();
  const double slabs = real(ceil_div(stage.domain[stage.lane_axis], kCell));
  const double per_row = counts.products * real(contraction.depth) * counts.taps *
                             (pairs_ ? paired::per_product(machine) : 0.5) +
                         counts.output_cells;
  return vectors *
             (counts.samples * counts.indices * counts.rows * slabs * per_row +
              counts.input_cells * real(contraction.groups * ceil_div(contraction.depth, kCell))) +
         packing_cycles(stage, counts, machine, false) +
         machine.costs->patches.rough_weight * weight_lines(stage, counts);
}

}  // namespace tailfuse::cpu::winograd
