// A linear layer with a few rows, as when a token is generated. Each weight is used so seldom that
// packing it would cost more than all else, so it is read once, where it lies.
#include "base/cpu_info.h"
#include "cpu/contraction/direct/contractor.h"
#include "cpu/contraction/direct/methods.h"
#include "cpu/dispatch.h"

namespace tailfuse::cpu::direct {
namespace {

class UnpackedContractor final : public DirectContractor {
 public:
  UnpackedContractor(const TileLayout& layout, const Stage& stage,
                     const ContractionOperands& operands)
      : DirectContractor(layout, stage, operands, nullptr) {}

  void fill(const Tile& tile) override {
    phases_.move_to(tile.box);
    const Range channels = tile.box[layout_.lane_axis()];
    const std::vector<Row>& rows = phases_.all()[0].rows;
    const Index per_slab = tile.stride[layout_.lane_axis()];
    const auto for_each_cell = [&](auto visit) {
      for (Index first = channels.begin; first < channels.end; first += kCell) {
        for (const Row& row : rows)
          visit(tile.data + (first - channels.begin) / kCell * per_slab + row.out, first);
      }
    };
    for_each_cell([](float* cell, Index) { std::fill_n(cell, kCell, 0.0f); });
    const Tensor weights = operands_.packer.weights();
    const Index per_channel = (*weights.strides)[0];
    const OwnKernels& own = own_kernels<OwnKernels>(layout_.kernels());
    const Address first_weight = weights.data + channels.begin * per_channel;
    const UnpackedKernels& typed = first_weight.dtype == Dtype::float32    ? own.unpacked
                                   : first_weight.dtype == Dtype::bfloat16 ? own.unpacked_bfloat16
                                                                           : own.unpacked_float16;
    (per_channel == 1 ? typed.by_terms : typed.by_channels)(
        {.input = pack_input({0, contraction_.depth}),
         .rows = rows.data(),
         .row_count = length(rows),
         .depth = contraction_.depth,
         .weights = first_weight.at,
         .pitch = per_channel == 1 ? (*weights.strides)[1] : per_channel,
         .channels = channels.size(),
         .out = tile.data,
         .out_per_slab = per_slab,
         .spares_caches = spares_caches_});
    for_each_cell([&](float* cell, Index first) {
      for (int lane = 0; lane < kCell; ++lane) cell[lane] += operands_.bias[first + lane];
    });
  }

 private:
  // A model of 16 bits seldom fits a cache, and would push out all else that a token needs. Intel's
  // cores give such lines too little room to fetch them this far ahead.
  bool spares_caches_ = has_16_bits(contraction_.weights) && cpu_info().adds_apart;
};

class Unpacked final : public Method {
 public:
  explicit Unpacked(bool by_terms) : by_terms_(by_terms) { steps_through_depth = false; }

  std::string describe(const Stage&) const override {
    return "direct, with the weights where they lie";
  }

  Cost cost(const Stage& stage, const Piece& tile) const override {
    const auto& k = tile.machine.costs->unpacked;
    double rows = 1;
    for (int axis = 0; axis < stage.lane_axis; ++axis) rows *= real(tile.box[axis].size());
    const double depth = real(stage.layer().depth);
    const double lines = real(ceil_div(tile.box[stage.lane_axis].size(), kCell));
    const double per_line =
        std::hypot(k.line * real(about(stage.layer().weights).bytes) / sizeof(float),
                   rows * tile.machine.vectors_per_cell() * k.multiply);
    return {.per_piece = depth * (lines * per_line + (by_terms_ ? k.piece : 0)) +
                         tile.machine.costs->direct.tile};
  }

  bool packs(const Stage&) const override { return false; }

  std::unique_ptr<Contractor> contractor(const TileLayout& layout, const Stage& stage,
                                         const ContractionOperands& operands) const override {
    return std::make_unique<UnpackedContractor>(layout, stage, operands);
  }

 private:
  bool by_terms_;
};

}  // namespace

std::shared_ptr<const Method> unpacked_method(const Schedule& plan, const Stage& stage) {
  const Contraction& layer = stage.layer();
  if (!layer.has_large_weights() || layer.frozen || layer.group_channels < kCell) return nullptr;
  const Shape& strides = plan.placements[plan.graph[stage.steps[0].node].operands[1]].strides;
  const bool by_terms = strides[0] == 1;
  // The other methods would have to widen the weights first.
  const bool widens =
      has_16_bits(layer.weights) && plan.unit_for(plan.graph[stage.steps[0].node]) == nullptr;
  const bool has_cells = strides[1] == 1 && layer.depth % kCell == 0;
  const Index most_rows = by_terms                                       ? 9
                          : !has_cells                                   ? 0
                          : widens && plan.machine.vector_width == kCell ? 8
                                                                         : 4;
  if (element_count(stage.domain) > most_rows * layer.group_channels) return nullptr;
  return std::make_shared<Unpacked>(by_terms);
}

}  // namespace tailfuse::cpu::direct
