// The direct algorithm multiplies every tap with every input that it meets. Its methods
// differ in what the lanes of a multiply-add hold.
#include <cmath>

#include "cpu/contraction/direct/contractor.h"
#include "cpu/contraction/direct/methods.h"
#include "cpu/tile/nest.h"

namespace tailfuse::cpu::direct {
namespace {

constexpr Index kMostDotChannels = 4;

std::string direct_name(const Stage& stage) {
  Index phases = 1;
  for (const Sliding& axis : stage.steps[0].sliding)
    phases *= std::min(axis.tap_step(), axis.output);
  return concat("direct", phases > 1 ? concat(" in ", phases, " phases") : "", ", ");
}

// Output channels, which all take one input.
class Broadcasting : public Method {
 public:
  explicit Broadcasting(const Contraction& layer) {
    if (layer.groups == 1 || layer.group_channels % kCell == 0) through = Through::adds_and_clamps;
    // A linear layer's rows often lie a power of two apart, which matters if they are read again.
    reads_in_place = !layer.is_linear || layer.group_channels <= Index{2} * kCell;
  }

  std::string describe(const Stage& stage) const override {
    return concat(direct_name(stage), stage.layer().depth_step, " input channels at a time");
  }

  Cost cost(const Stage& stage, const Piece& tile) const override {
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
    const double weight_lines = real(layer.depth * layer.taps);
    const double all_lines = weight_lines * real(ceil_div(stage.domain[lane], kCell));
    const double distant = spilled(all_lines * kCellBytes, kSharedCacheBytes);
    const double l2 = real(machine.l2_bytes);
    // Packing ahead writes the weights to memory and reads them back, which pays only with reuse.
    const double by_tile = k.pack * machine.vectors_per_cell() + k.pack_distant * distant;
    const double ahead = layer.frozen ? 0 : by_tile + k.write_distant * distant;
    const double reading = k.read + k.read_past_l2 * spilled(all_lines * kCellBytes, l2 / 2) +
                           k.read_distant * distant;
    const bool packs_ahead =
        layer.frozen || (position_tiles > 1 && reading + ahead / real(position_tiles) < by_tile);
    cycles += slabs * weight_lines * (packs_ahead ? reading : by_tile);

    const bool keeps_input = work.depth_steps == 1 && layer.groups == 1;
    const bool shares_input = keeps_input && position_tiles >= Index{4} * machine.threads;
    cycles += tile.reading_cycles(input) * (layer.in_place.empty() ? 1 : k.in_place) * groups *
              work.depth_steps / (keeps_input ? tiles_per_packing(stage, machine) : 1);
    // Each panel reads the packed input again. That is hidden behind the products while it is near.
    const double packed_bytes = input_positions * real(layer.depth_step) * sizeof(float);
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

  bool packs(const Stage& stage) const override {
    return stage.layer().frozen || !steps_through_depth || stage.layer().loops.packs_ahead;
  }

  std::unique_ptr<Contractor> contractor(const TileLayout& layout, const Stage& stage,
                                         const ContractionOperands& operands) const override {
    return std::make_unique<DirectContractor>(layout, stage, operands, operands.packed);
  }

 protected:
  struct Work {
    Index channels;
    double positions = 1;
    double phases = 1;
    double taps = 1;  // Of one position, on average.
    double panels = 1;
    double depth_steps = 1;
  };

  // Two FMA units. Few rows leave them waiting, and so does a narrow panel where vectors are wide.
  virtual double product_cycles(const Stage& stage, const Work& work,
                                const Machine& machine) const {
    const auto& k = machine.costs->direct;
    const double vectors = machine.vectors_per_cell();
    const double slabs = real(ceil_div(work.channels, kCell));
    const double rows = std::max(work.positions / work.phases, 1.0);
    const double narrow =
        1 +
        k.narrow_panel * (std::ceil(slabs / machine.panel_slabs) * machine.panel_slabs / slabs - 1);
    const double products = work.panels * work.taps * real(stage.layer().depth) * work.phases *
                            std::max(rows + k.extra_rows, k.least_rows);
    return k.slowdown * products * narrow * vectors / 2 +
           work.phases * work.panels * work.depth_steps * (k.call + k.finish * rows * vectors);
  }
};

// Terms of one sum, for a layer with very few output channels.
class Dots final : public Broadcasting {
 public:
  explicit Dots(const Contraction& layer) : Broadcasting(layer) {
    rounds_by_tile = true;  // The tile decides which taps lie together, and so each term's lane.
    steps_through_depth = false;
    reads_in_place = layer.depth % kCell == 0;
    through = Through::never;
  }

  std::string describe(const Stage& stage) const override {
    return direct_name(stage) + "by dot products";
  }

  // As [output][tap][input channel].
  PackedWeights pack(const Stage& stage, const WeightPacker& packer, int) const override {
    const Contraction& layer = stage.layer();
    const Index terms = layer.taps * layer.depth;
    const Buffer panel = allocate(packer.panel_floats());
    packer.pack_panel(0, 0, panel.get());
    Buffer packed = allocate(layer.group_channels * terms + kCell);
    Nest nest;
    nest.push({layer.group_channels, {terms, 1}});
    nest.push({terms, {1, kCell}});
    nest.copy(packer.kernels(), packed.get(), panel.get());
    return {.data = std::move(packed)};
  }

  std::unique_ptr<Contractor> contractor(const TileLayout& layout, const Stage& stage,
                                         const ContractionOperands& operands) const override {
    return std::make_unique<DotContractor>(layout, stage, operands, operands.packed);
  }

 private:
  double product_cycles(const Stage& stage, const Work& work,
                        const Machine& machine) const override {
    const auto& k = machine.costs->dots;
    // Where the depth is no whole number of cells, a row of taps is still one run.
    const Sliding& last = stage.steps[0].sliding.back();
    const Index run = last.mode == Sliding::Mode::forward && last.dilation == 1 ? last.kernel : 1;
    const double loads =
        work.taps / real(run) * real(ceil_div(run * stage.layer().depth, machine.vector_width));
    const double channels = real(work.channels);
    return work.positions *
               (loads * (k.load + k.multiply * channels) + k.position + k.across_lanes * channels) +
           k.phase * work.phases;
  }
};

// Eight output channels, each with two terms.
class Halves final : public Broadcasting {
 public:
  static bool applies(const Contraction& layer, const Machine& machine) {
    constexpr Index kMostTermsInHalves = 4096;  // They make two serial sums.
    const Index halves = ceil_div(layer.group_channels, kCell / 2);
    return machine.vector_width == kCell && layer.taps * layer.depth <= kMostTermsInHalves &&
           (layer.groups > 1 ? layer.group_channels == kCell / 2
                             : halves != 4 && halves <= kMostHalves);
  }

  Halves(const Contraction& layer, int lane_axis) : Broadcasting(layer) {
    // With an odd depth, the tile decides which taps lie together, and so each term's lane.
    rounds_by_tile = layer.depth % 2 == 1;
    may_pack_by_tile = steps_through_depth = false;
    through = Through::adds_and_clamps;
    if (layer.groups == 1) grid[lane_axis].span = round_up(layer.group_channels, kCell);
  }

  std::string describe(const Stage& stage) const override {
    return direct_name(stage) + "two terms in each vector";
  }

  PackedWeights pack(const Stage& stage, const WeightPacker& packer, int) const override {
    return HalvesContractor::pack(stage.layer(), packer);
  }

  std::unique_ptr<Contractor> contractor(const TileLayout& layout, const Stage& stage,
                                         const ContractionOperands& operands) const override {
    return std::make_unique<HalvesContractor>(layout, stage, operands);
  }

 private:
  double product_cycles(const Stage& stage, const Work& work,
                        const Machine& machine) const override {
    const auto& k = machine.costs->halves;
    const Contraction& layer = stage.layer();
    const double halves = real(ceil_div(work.channels, kCell / 2));
    const double rows = std::max(work.positions / work.phases + k.extra_rows, k.least_rows);
    const double runs = work.taps / real(stage.steps[0].sliding.back().kernel);
    const double steps = (work.taps * real(layer.depth) + runs * real(layer.depth % 2)) / 2;
    return work.phases * halves * (rows * (steps * k.step + k.finish) + k.call);
  }
};

// Output channels of narrow groups, each with an input of its own.
class Lanewise final : public Method {
 public:
  Lanewise(const Contraction& layer, bool lies_in_cells) {
    steps_through_depth = false;
    reads_in_place = layer.depth == 1 && layer.group_channels == 1 && lies_in_cells;
    through = Through::clamps;
  }

  std::string describe(const Stage& stage) const override {
    return direct_name(stage) + "each lane on its own input";
  }

  Cost cost(const Stage& stage, const Piece& tile) const override {
    const auto& k = tile.machine.costs->lanewise;
    const Contraction& layer = stage.layer();
    const int lane = stage.lane_axis;
    double outputs = real(ceil_div(tile.box[lane].size(), kCell));
    double inputs = outputs * real(layer.depth);
    double terms = real(layer.depth);
    Extents input{};
    for (int axis = 0; axis < stage.rank(); ++axis) {
      if (axis == lane) continue;
      const Sliding& sliding = stage.steps[0].sliding[axis];
      input[axis] = sliding.input_range(tile.box[axis]).size();
      outputs *= real(tile.box[axis].size());
      inputs *= real(input[axis]);
      terms *= real(sliding.kernel) / real(sliding.tap_step());
    }
    input[lane] = ceil_div(tile.box[lane].size(), layer.group_channels) * layer.depth;
    const double bytes = inputs * kCellBytes;
    const double spreading = layer.depth * layer.group_channels > 1 ? k.spread : 0;
    return {
        .per_piece = outputs * (terms + k.extra_terms) * tile.machine.vectors_per_cell() * k.term +
                     tile.reading_cycles(input) +
                     inputs * (spreading + cycles_per_cell(bytes, tile.machine)) + k.tile,
        .scratch_bytes = bytes};
  }

  std::unique_ptr<Contractor> contractor(const TileLayout& layout, const Stage& stage,
                                         const ContractionOperands& operands) const override {
    return std::make_unique<LanewiseContractor>(layout, stage, operands);
  }
};

}  // namespace

Methods offer(const Schedule& plan, const Stage& stage) {
  const Contraction& layer = stage.layer();
  if (layer.is_batched) return {batched_method()};
  if (layer.is_planar) return {planar_method(layer)};
  if (layer.groups > 1 && layer.group_channels < kCell / 2) {
    if (auto sliding = sliding_method(plan, stage)) return {std::move(sliding)};
    return {std::make_shared<Lanewise>(layer, plan.lies_in_cells(stage.intake.source, 1))};
  }
  if (auto unpacked = unpacked_method(plan, stage)) return {std::move(unpacked)};
  Methods methods = {std::make_shared<Broadcasting>(layer)};
  if (layer.groups == 1 && layer.group_channels <= kMostDotChannels)
    methods.push_back(std::make_shared<Dots>(layer));
  if (Halves::applies(layer, plan.machine))
    methods.push_back(std::make_shared<Halves>(layer, stage.lane_axis));
  return methods;
}

}  // namespace tailfuse::cpu::direct
