#include "cpu/contraction/direct/contractor.h"

#include "cpu/tile/nest.h"

namespace tailfuse::cpu::direct {

// The floats that one position of a lanewise contraction's packed input has for each input channel
// of a group. The groups at both ends may reach past the tile.
static Index lanewise_pitch(const Stage& stage) {
  const Index beyond = 2 * (stage.layer().group_channels - 1);
  return staggered(round_up(stage.tile[stage.lane_axis], kCell) + round_up(beyond, kCell));
}

LanewiseContractor::LanewiseContractor(const TileLayout& layout, const Stage& stage,
                                       const ContractionOperands& operands)
    : DirectContractor(layout, stage, operands, operands.packed, lanewise_pitch(stage)),
      pitch_(lanewise_pitch(stage)) {}

void LanewiseContractor::fill(const Tile& tile) {
  phases_.move_to(tile.box);
  const Range channels = tile.box[1];
  const Index per_slab = operands_.packer.panel_floats();
  Product product{.input = spread_input(channels),
                  .weights = packed_ + channels.begin / kCell * per_slab,
                  .bias = operands_.bias.data() + channels.begin,
                  .out = tile.data,
                  .depth = contraction_.depth,
                  .channels = static_cast<int>(channels.size()),
                  .weights_per_slab = per_slab,
                  .out_per_slab = tile.stride[1],
                  .clamp = contraction_.finish.clamp};
  for (const Phase& phase : phases_.all()) {
    phase.apply_to(product);
    layout_.kernels().multiply_lanes(product, pitch_);
  }
}

const float* LanewiseContractor::spread_input(Range channels) {
  const Index depth = contraction_.depth;
  const Index each = contraction_.group_channels;
  const Range groups = {channels.begin / each, ceil_div(channels.end, each)};
  Box box = phases_.input_box();
  box[1] = {groups.begin * depth, groups.end * depth};
  if (!contraction_.in_place.empty()) return reader_.locate(box).floats();

  const auto [strides, floats] = layout_.packed_positions(box, depth * pitch_);
  float* packed = input_.reserve(floats);
  if (floats == 0) return packed;
  // Spare lanes never reach a result, but stale bits in them may be subnormal, which is slow.
  if (floats > cleared_) std::fill_n(packed, cleared_ = floats, 0.0f);
  if (depth * each == 1) {
    reader_.read(box, packed, strides);
    return packed;
  }
  const auto [plain_strides, plain_floats] = layout_.packed_positions(box, box[1].size());
  float* plain = spare_.reserve(plain_floats);
  reader_.read(box, plain, plain_strides);
  Nest spread;
  spread.push({plain_floats / box[1].size(), {depth * pitch_, box[1].size()}});
  spread.push({depth, {pitch_, 1}});
  spread.push({groups.size(), {each, depth}});
  spread.push({each, {1, 0}});
  spread.run(packed, {plain}, layout_.kernels().copy);
  return packed + channels.begin % each;
}

}  // namespace tailfuse::cpu::direct
