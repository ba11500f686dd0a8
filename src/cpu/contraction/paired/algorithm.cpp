// Winograd's inner product of 1968 trades multiplications for additions:
//   x0 * w0 + x1 * w1 == (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1
// Summed over the terms, the last two are one number for each row and one for each column: their
// corrections. It pays where a core has units for additions beside those for multiply-adds.
#include <cmath>

#include "cpu/contraction/paired/contractor.h"
#include "cpu/contraction/paired/inside.h"

namespace tailfuse::cpu::paired {
namespace {

// With fewer, too many rows are dominated by one. Up to the second, screening such rows again costs
// more than pairs save.
constexpr Index kLeastTerms = 16;
constexpr Index kLeastTermsThatPay = 72;
constexpr Index kLeastRows = 10;

class Paired final : public Method {
 public:
  Paired(const Schedule& plan, const Stage& stage) {
    const Contraction& layer = stage.layer();
    const Node& node = plan.graph[stage.steps[0].node];
    const Shape& strides = plan.placements[node.operands[1]].strides;
    may_pack_by_tile = layer.taps == 1 && !layer.frozen &&
                       std::ranges::none_of(stage.steps[0].sliding, &Sliding::meets_padding) &&
                       (strides[1] == 1 || (layer.is_linear && strides[0] == 1));
    rounds_by_tile = true;  // The tile decides which rows share a chunk, and so a verdict.
    grid[stage.lane_axis].span = 2 * Index{plan.machine.vector_width};
    packing = {plan.machine.vector_width,
               std::ranges::any_of(stage.steps[0].sliding, &Sliding::meets_padding) ? 1 : 0};
    steps_through_depth = false;
    applies_gate = layer.is_gated;
    through = Through::adds_and_clamps;
  }

  std::string describe(const Stage& stage) const override {
    return concat("paired products, ",
                  std::min(Passes(stage.layer()).step, Passes(stage.layer()).terms),
                  " terms at a time");
  }

  double rough_cycles(const Stage& stage, const Machine& machine) const override {
    return real(element_count(stage.domain) * Passes(stage.layer()).terms) / machine.vector_width *
           per_product(machine);
  }

  Cost cost(const Stage& stage, const Piece& tile) const override {
    const Machine& machine = tile.machine;
    const auto& k = machine.costs->pairs;
    const Contraction& layer = stage.layer();
    const Passes passes(layer);
    const int lane = stage.lane_axis;
    Index rows = 1;
    Extents input{};
    input[lane] = layer.depth;
    double input_bytes = real(layer.depth) * sizeof(float);
    for (int axis = 0; axis < stage.rank(); ++axis) {
      if (axis == lane) continue;
      rows *= tile.box[axis].size();
      input[axis] = stage.steps[0].sliding[axis].input_range(tile.box[axis]).size();
      input_bytes *= real(input[axis]);
    }
    const double l2 = real(machine.l2_bytes);
    const double terms = real(round_up(passes.terms, kTermsAtOnce));
    const double slabs = real(ceil_div(tile.box[lane].size(), kCell));
    const double panels = real(ceil_div(tile.box[lane].size(), grid[lane].span));
    const double chunks = real(ceil_div(rows, chunk_rows(machine.accumulators)));
    // A linear layer's panel goes through as many passes at once as the cache holds rows for.
    const double pass_bytes = real(rows * passes.step) * sizeof(float);
    const Index most_held =
        layer.is_linear ? static_cast<Index>(k.held_reach * l2 / pass_bytes) : 1;
    const Index held =
        ceil_div(passes.count, ceil_div(passes.count, std::max<Index>(most_held, 1)));
    const bool holds_all = held == passes.count;
    const double packed_bytes = real(held) * pass_bytes;
    const double sum_bytes = !holds_all ? real(rows) * slabs * kCellBytes : 0;
    const double scratch_bytes = packed_bytes + (layer.in_place.empty() ? input_bytes : 0);
    const double products = std::max(real(rows), k.least_rows * chunks) * terms * 2 *
                            per_product(machine) *
                            (1 + k.past_l2 * spilled(packed_bytes, k.rows_reach * l2));
    const double sums =
        k.panel + k.chunk * chunks +
        real(rows) * (k.finish + k.finish_past_l2 * spilled(sum_bytes + packed_bytes, l2));
    double cycles = panels * (products + real(passes.count) * sums) + k.tile;

    const Index lane_tiles = stage.tile_counts[lane];
    const Index position_tiles = element_count(stage.tile_counts) / lane_tiles;
    const bool shares_input = holds_all && position_tiles >= Index{4} * machine.threads;
    const bool gathers = layer.taps > 1 || layer.depth % machine.vector_width != 0;
    const double packing_rows =
        real(rows) *
        (real(passes.count) * k.row +
         (gathers ? k.run * real(layer.taps / stage.steps[0].sliding.back().kernel) : 0) +
         terms / machine.vector_width * (k.scale + (gathers ? k.gather : 0)));
    const double reading_rows =
        tile.reading_cycles(input) * (layer.in_place.empty() ? 1 : k.in_place) +
        (tile.input_strides[lane] == 1 ? 0 : input_bytes / kCellBytes * k.transposed);
    cycles += (packing_rows + reading_rows) / (holds_all ? tiles_per_packing(stage, machine) : 1);
    if (layer.in_place.empty())
      cycles += input_bytes / kCellBytes * k.copy_past_l2 * spilled(scratch_bytes, k.l2_reach * l2);
    if (!holds_all && !layer.is_linear && !layer.in_place.empty())
      cycles += input_bytes / kCellBytes * k.piece_distant *
                spilled(tile.input_floats * sizeof(float), kSharedCacheBytes);

    const double all_lines = terms * real(ceil_div(stage.domain[lane], kCell));
    const double distant = spilled(all_lines * kCellBytes, kSharedCacheBytes);
    const double by_tile =
        (k.pack + (has_16_bits(layer.weights) ? k.widen : 0)) * machine.vectors_per_cell() +
        k.pack_distant * distant;
    const double ahead = layer.frozen ? 0 : by_tile + k.write + k.write_distant * distant;
    const double reading =
        k.read_past_l2 * spilled(all_lines * kCellBytes, l2 / 2) + k.read_distant * distant;
    const bool packs_ahead =
        !may_pack_by_tile || (all_lines * kCellBytes <= kMostBytesPackedAhead &&
                              reading + ahead / real(position_tiles) < by_tile);
    cycles += slabs * terms * (packs_ahead ? reading : by_tile);
    return {.per_piece = cycles,
            .per_call = (packs_ahead ? all_lines * ahead : 0) + k.call,
            .scratch_bytes = scratch_bytes,
            .piece_weight_lines = slabs * terms,
            .all_weight_lines = all_lines,
            .shares_input = shares_input,
            .loops = {.packs_ahead = packs_ahead, .depth = held * passes.step}};
  }

  PackedWeights pack(const Stage& stage, const WeightPacker& packer, int threads) const override {
    return pack_weights(stage, packer, threads);
  }

  std::unique_ptr<Contractor> contractor(const TileLayout& layout, const Stage& stage,
                                         const ContractionOperands& operands) const override {
    return std::make_unique<PairContractor>(layout, stage, operands);
  }

 private:
  static constexpr double kMostBytesPackedAhead = 32 << 20;  // On each call.
};

}  // namespace

Methods offer(const Schedule& plan, const Stage& stage) {
  const Index terms = stage.layer().depth * stage.layer().taps;
  if (stage.layer().groups > 1 || plan.graph[stage.steps[0].node].op == Op::conv_transpose ||
      terms < kLeastTerms)
    return {};
  // A few rows wait for their weights, however they multiply them. And a weight loses the same
  // bits beside all inputs of one size, so a sum over the rows would add up their errors.
  if ((element_count(stage.domain) < kLeastRows * stage.layer().group_channels ||
       terms < kLeastTermsThatPay || plan.summed[stage.steps[0].node]) &&
      plan.policy.use("paired_products") != Use::wherever_possible)
    return {};
  return {std::make_shared<Paired>(plan, stage)};
}

}  // namespace tailfuse::cpu::paired
