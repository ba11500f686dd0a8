#include "cpu/direct.h"

#include <utility>

#include "cpu/nest.h"

namespace tailfuse::cpu {

void DirectContractor::fill(const Tile& tile) {
  phases_.move_to(tile.box);
  Index positions = 1;
  for (int level = 1; level < layout_.rank(); ++level)
    positions *= tile.box[layout_.axis_at(level)].size();
  const Index per_block = positions * kCell;

  const Range channels = tile.box[layout_.lane_axis()];
  for (Index begin = channels.begin; begin < channels.end;) {
    const Index group = begin / contraction_.group_channels;
    Index end = std::min(channels.end, (group + 1) * contraction_.group_channels);
    const Index block = begin / kCell;
    float* out = tile.data + (block - channels.begin / kCell) * per_block;
    if (begin % kCell == 0) {
      // Lanes past the group's end come out wrong, until the next group replaces them.
      multiply_group(group, {begin, end}, out, per_block);
    } else {
      end = std::min(end, (block + 1) * kCell);
      float* spare = spare_.reserve(per_block);
      multiply_group(group, {block * kCell, end}, spare, per_block);
      Nest lanes;
      lanes.push({positions, {kCell, kCell}});
      lanes.push({end - begin, {1, 1}});
      lanes.copy(layout_.kernels().copy, out + begin % kCell, spare + begin % kCell);
    }
    begin = end;
  }
}

void DirectContractor::fill_part(const Tile& tile, const Box& box) {
  const Tile part = layout_.make(box, {}, part_);
  fill(part);
  layout_.copy(tile, part, box);
}

void DirectContractor::multiply_group(Index group, Range channels, float* out,
                                      Index out_per_block) {
  const Range blocks = {channels.begin / kCell, ceil_div(channels.end, kCell)};
  const Kernels& kernels = layout_.kernels();
  const WeightPacker& packer = operands_.packer;
  const Index panel_floats = packer.panel_floats();
  const Index depth_blocks = packer.depth_blocks();
  for (Index depth_block = 0; depth_block < depth_blocks; ++depth_block) {
    const Index first = depth_block * contraction_.depth_block;
    Product product{.depth = std::min(contraction_.depth_block, contraction_.depth - first),
                    .out_per_block = out_per_block};
    const Index channel = group * contraction_.depth + first;
    product.input = pack_input({channel, channel + product.depth});

    for (Index block = blocks.begin; block < blocks.end; block += kernels.panel_blocks) {
      const Index count = std::min<Index>(kernels.panel_blocks, blocks.end - block);
      product.channels = static_cast<int>(std::min(count * kCell, channels.end - block * kCell));
      product.out = out + (block - blocks.begin) * out_per_block;
      product.bias = depth_block == 0 ? operands_.bias.data() + block * kCell : nullptr;
      if (packed_ != nullptr) {
        product.weights_per_block = depth_blocks * panel_floats;
        product.weights = packed_ + block * product.weights_per_block + depth_block * panel_floats;
      } else {
        float* panel = panel_.reserve(count * panel_floats);
        for (Index i = 0; i < count; ++i)
          packer.pack_panel(block + i, depth_block, panel + i * panel_floats);
        product.weights_per_block = panel_floats;
        product.weights = panel;
      }
      if (depth_blocks > 1 && contraction_.taps == 1) {
        // To the next panel of this depth block, or else to the first of the next.
        Index ahead = count * product.weights_per_block;
        if (block + count == blocks.end) {
          ahead = (blocks.begin - block) * product.weights_per_block +
                  (depth_block + 1 < depth_blocks ? panel_floats : 0);
        }
        product.next_weights = product.weights + (packed_ != nullptr ? ahead : 0);
      }
      for (const Phase& phase : phases_.all()) {
        phase.apply_to(product);
        kernels.multiply(product);
      }
    }
  }
}

const float* DirectContractor::pack_input(Range channels) {
  Box box = phases_.input_box();
  box[layout_.lane_axis()] = channels;
  if (!contraction_.in_place.empty()) return reader_.locate(box);
  const auto [strides, floats] = layout_.packed_positions(box, contraction_.depth_block);
  // A tile that no tap reaches still forms row addresses, so it too needs a buffer.
  float* packed = input_.reserve(floats);
  if (floats > 0 && std::exchange(packed_box_, box) != box) reader_.read(box, packed, strides);
  return packed;
}

}  // namespace tailfuse::cpu
