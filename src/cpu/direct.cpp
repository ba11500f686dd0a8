#include "cpu/direct.h"

#include <utility>

#include "base/cpu_info.h"
#include "base/interruption.h"
#include "cpu/nest.h"

namespace tailfuse::cpu {

void DirectContractor::fill(const Tile& tile) {
  phases_.move_to(tile.box);
  if (contraction_.lanes == plan::Lanes::inputs) return multiply_narrow(tile);
  const Index per_block =
      contraction_.through.empty() ? layout_.packed_positions(tile.box, kCell).second : kCell;
  const Tensor addend = operands_.addend;
  to_addend_ = addend.data == nullptr
                   ? std::nullopt
                   : std::optional(layout_.in_memory(tile.box, addend).data - tile.data);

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
      lanes.push({per_block / kCell, {kCell, kCell}});
      lanes.push({end - begin, {1, 1}});
      lanes.copy(layout_.kernels().copy, out + begin % kCell, spare + begin % kCell);
    }
    begin = end;
  }
}

void DirectContractor::multiply_narrow(const Tile& tile) {
  Product product{.input = pack_input({0, contraction_.depth}),
                  .weights = packed_,
                  .bias = operands_.bias.data(),
                  .out = tile.data,
                  .depth = contraction_.depth,
                  .channels = static_cast<int>(contraction_.group_channels),
                  .weights_per_block = contraction_.taps * contraction_.depth};
  for (const Phase& phase : phases_.all()) {
    phase.apply_to(product);
    layout_.kernels().multiply_narrow(product);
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
  // Unless this thread has just used these weights, and its cache holds them.
  const bool is_far =
      std::exchange(latest_blocks_, blocks) != blocks ||
      blocks.size() * depth_blocks * panel_floats * Index{sizeof(float)} > cpu_info().l2_bytes / 2;
  for (Index depth_block = 0; depth_block < depth_blocks; ++depth_block) {
    if (depth_block > 0) check_interruption();
    const Index first = depth_block * contraction_.depth_block;
    Product product{
        .depth = std::min(contraction_.depth_block, contraction_.depth - first),
        .out_per_block = out_per_block,
        .clamp = depth_block + 1 == depth_blocks ? clamp_of(contraction_.finish) : Clamp{},
        .is_distant = depth_blocks > 1 || !contraction_.through.empty()};
    const Index channel = group * contraction_.depth + first;
    product.input = pack_input({channel, channel + product.depth});

    for (Index block = blocks.begin; block < blocks.end; block += kernels.panel_blocks) {
      const Index count = std::min<Index>(kernels.panel_blocks, blocks.end - block);
      product.channels = static_cast<int>(std::min(count * kCell, channels.end - block * kCell));
      product.fetches_input = contraction_.fetches_input && block == blocks.begin;
      product.out = out + (block - blocks.begin) * out_per_block;
      product.bias = depth_block == 0 ? operands_.bias.data() + block * kCell : nullptr;
      product.addend = depth_block > 0 ? product.out
                       : to_addend_    ? product.out + *to_addend_
                                       : nullptr;
      Upcoming upcoming;
      if (packed_ != nullptr) {
        product.weights_per_block = depth_blocks * panel_floats;
        product.weights = packed_ + block * product.weights_per_block + depth_block * panel_floats;
        // The next panel of this depth block, or else the first of the next.
        const bool wraps = block + count == blocks.end;
        const Index next = wraps ? blocks.begin : block + count;
        if (is_far && (!wraps || depth_block + 1 < depth_blocks)) {
          upcoming = {packed_ + next * product.weights_per_block +
                          (depth_block + (wraps ? 1 : 0)) * panel_floats,
                      std::min<Index>(kernels.panel_blocks, blocks.end - next),
                      panel_floats / kCell};
          product.upcoming = &upcoming;
        }
      } else {
        float* panel = panel_.reserve(count * panel_floats);
        for (Index i = 0; i < count; ++i)
          packer.pack_panel(block + i, depth_block, panel + i * panel_floats);
        product.weights_per_block = panel_floats;
        product.weights = panel;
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
  float* packed = input_.reserve(floats + kCell);
  if (floats > 0 && std::exchange(packed_box_, box) != box) reader_.read(box, packed, strides);
  return packed;
}

}  // namespace tailfuse::cpu
