// The direct algorithm multiplies every tap with every input that it meets. Its methods
// differ in what the lanes of a multiply-add hold.
#include <cmath>

#include "cpu/contraction/direct/broadcasting.h"
#include "cpu/contraction/direct/contractor.h"
#include "cpu/contraction/direct/methods.h"
#include "cpu/tile/nest.h"

namespace tailfuse::cpu::direct {
namespace {

constexpr Index kMostDotChannels = 4;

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
  if (layer.is_batched) return {batched_method(plan.unit_for(plan.graph[stage.steps[0].node]))};
  if (layer.is_planar) return {planar_method(layer)};
  if (layer.groups > 1 && layer.group_channels < kCell / 2) {
    if (auto sliding = sliding_method(plan, stage)) return {std::move(sliding)};
    return {std::make_shared<Lanewise>(layer, plan.lies_in_cells(stage.intake.source, 1))};
  }
  if (auto unpacked = unpacked_method(plan, stage)) return {std::move(unpacked)};
  // Each thread would put the gates into its own copy of the weights.
  constexpr Index kMostGatedWeights = 1 << 16;
  const Index positions = element_count(stage.domain) / stage.domain[stage.lane_axis];
  const bool gates_weights = layer.is_gated && layer.frozen &&
                             layer.depth * layer.group_channels <= kMostGatedWeights &&
                             positions >= Index{3} * plan.machine.cores * layer.group_channels;
  const auto gating = [&](std::shared_ptr<Method> method) {
    method->applies_gate = gates_weights;
    return method;
  };
  Methods methods = {gating(std::make_shared<Broadcasting>(layer))};
  if (layer.groups == 1 && layer.group_channels <= kMostDotChannels)
    methods.push_back(std::make_shared<Dots>(layer));
  if (Halves::applies(layer, plan.machine))
    methods.push_back(gating(std::make_shared<Halves>(layer, stage.lane_axis)));
  return methods;
}

}  // namespace tailfuse::cpu::direct
