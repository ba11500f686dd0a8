#include "cpu/contraction/direct/contractor.h"

#include <utility>

#include "base/cpu_info.h"
#include "base/interruption.h"
#include "cpu/tile/nest.h"

namespace tailfuse::cpu::direct {

float* DirectContractor::room_for_gated(Index floats) {
  return gates().empty() || packed_ != operands_.packed->data.get() ? nullptr
                                                                    : panel_.reserve(floats);
}

void DirectContractor::gate_panels() {
  const Index per_slab = operands_.packer.depth_steps() * panel_floats_;
  const Index floats = operands_.packer.slabs() * per_slab;
  float* const gated = room_for_gated(floats);
  if (gated == nullptr) return;
  const std::span<const float> gate = gates();
  for (Index slab = 0; slab < floats; slab += per_slab) {
    for (Index k = 0, at = slab; k < contraction_.depth; ++k, at += kCell) {
#pragma omp simd
      for (Index i = at; i < at + kCell; ++i) gated[i] = packed_[i] * gate[k];
    }
  }
  packed_ = gated;
}

void DirectContractor::fill(const Tile& tile) {
  gate_panels();
  phases_.move_to(tile.box);
  const Index per_slab =
      contraction_.through.empty() ? layout_.packed_positions(tile.box, kCell).second : kCell;
  const Tensor addend = operands_.addend;
  to_addend_ = contraction_.finish.addend < 0
                   ? std::nullopt
                   : std::optional(layout_.in_memory(tile.box, addend).data - tile.data);

  const Range channels = tile.box[layout_.lane_axis()];
  for (Index begin = channels.begin; begin < channels.end;) {
    const Index group = begin / contraction_.group_channels;
    Index end = std::min(channels.end, (group + 1) * contraction_.group_channels);
    const Index slab = begin / kCell;
    float* out = tile.data + (slab - channels.begin / kCell) * per_slab;
    if (begin % kCell == 0) {
      // Lanes past the group's end come out wrong, until the next group replaces them.
      multiply_group(group, {begin, end}, out, per_slab);
    } else {
      end = std::min(end, (slab + 1) * kCell);
      float* spare = spare_.reserve(per_slab);
      multiply_group(group, {slab * kCell, end}, spare, per_slab);
      Nest lanes;
      lanes.push({per_slab / kCell, {kCell, kCell}});
      lanes.push({end - begin, {1, 1}});
      lanes.copy(layout_.kernels(), out + begin % kCell, spare + begin % kCell);
    }
    begin = end;
  }
}

void DirectContractor::restart() {
  packed_ = operands_.packed != nullptr ? operands_.packed->data.get() : nullptr;
  latest_slabs_ = {};
  packed_box_ = {};
}

void DotContractor::fill(const Tile& tile) {
  phases_.move_to(tile.box);
  Product product{.input = pack_input({0, contraction_.depth}),
                  .weights = packed_,
                  .bias = operands_.bias.data(),
                  .out = tile.data,
                  .depth = contraction_.depth,
                  .channels = static_cast<int>(contraction_.group_channels),
                  .weights_per_slab = contraction_.taps * contraction_.depth};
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

void DirectContractor::multiply_group(Index group, Range channels, float* out, Index out_per_slab) {
  const Range slabs = {channels.begin / kCell, ceil_div(channels.end, kCell)};
  const Index depth_steps = operands_.packer.depth_steps();
  // Unless this thread has just used these weights, and its cache holds them.
  const bool is_far =
      std::exchange(latest_slabs_, slabs) != slabs ||
      slabs.size() * depth_steps * panel_floats_ * Index{sizeof(float)} > cpu_info().l2_bytes / 2;
  for (Index depth_step = 0; depth_step < depth_steps; ++depth_step) {
    if (depth_step > 0) check_interruption();
    const Index first = depth_step * contraction_.depth_step;
    const Index depth = std::min(contraction_.depth_step, contraction_.depth - first);
    Product product{.depth = stage_.method().packed_depth(depth),
                    .out_per_slab = out_per_slab,
                    .clamp = depth_step + 1 == depth_steps ? contraction_.finish.clamp : Clamp{},
                    .is_distant = depth_steps > 1 || !contraction_.through.empty()};
    const Index channel = group * contraction_.depth + first;
    product.input = pack_input({channel, channel + depth});

    for (Index slab = slabs.begin; slab < slabs.end; slab += panel_slabs_) {
      const Index count = std::min(panel_slabs_, slabs.end - slab);
      product.channels = static_cast<int>(std::min(count * kCell, channels.end - slab * kCell));
      product.fetches_input = fetches_input_ && slab == slabs.begin;
      product.out = out + (slab - slabs.begin) * out_per_slab;
      product.bias = depth_step == 0 ? operands_.bias.data() + slab * kCell : nullptr;
      product.addend = depth_step > 0 ? product.out
                       : to_addend_   ? product.out + *to_addend_
                                      : nullptr;
      Upcoming upcoming;
      if (packed_ != nullptr) {
        product.weights_per_slab = depth_steps * panel_floats_;
        product.weights = packed_ + slab * product.weights_per_slab + depth_step * panel_floats_;
        // The next panel of this depth step, or else the first of the next.
        const bool wraps = slab + count == slabs.end;
        const Index next = wraps ? slabs.begin : slab + count;
        if (is_far && (!wraps || depth_step + 1 < depth_steps)) {
          upcoming = {packed_ + next * product.weights_per_slab +
                          (depth_step + (wraps ? 1 : 0)) * panel_floats_,
                      std::min(panel_slabs_, slabs.end - next), panel_floats_ / kCell};
          product.upcoming = &upcoming;
        }
      } else {
        float* panel = panel_.reserve(count * panel_floats_);
        for (Index i = 0; i < count; ++i)
          pack_panel(slab + i, depth_step, panel + i * panel_floats_);
        product.weights_per_slab = panel_floats_;
        product.weights = panel;
      }
      for (const Phase& phase : phases_.all()) {
        phase.apply_to(product);
        multiply_(product);
      }
    }
  }
}

const float* DirectContractor::pack_input(Range channels) {
  Box box = phases_.input_box();
  box[layout_.lane_axis()] = channels;
  if (!contraction_.in_place.empty()) return reader_.locate(box).floats();
  const auto [strides, floats] =
      layout_.packed_positions(box, contraction_.depth_step * phases_.per_channel());
  // A tile that no tap reaches still forms row addresses, so it too needs a buffer.
  float* packed = input_.reserve(floats + kCell);
  if (floats > 0 && std::exchange(packed_box_, box) != box) reader_.read(box, packed, strides);
  return packed;
}

}  // namespace tailfuse::cpu::direct
