#include "cpu/contraction/direct/contractor.h"

#include "cpu/contraction/direct/kernels.h"
#include "cpu/dispatch.h"

namespace tailfuse::cpu::direct {
namespace {

constexpr Index kHalf = kCell / 2;

// The channels that one call of the micro-kernel takes: all of them, or those of two groups.
Index channels_at_once(const Contraction& layer) {
  return layer.groups > 1 ? kCell : round_up(layer.group_channels, kCell);
}

// With an odd depth, a run of taps may start at any term.
Index terms_per_vector(const Contraction& layer) { return 2 - layer.depth % 2; }

Index vectors_per_half(const Contraction& layer) {
  return layer.taps * layer.depth / terms_per_vector(layer);
}

}  // namespace

// As [call of the micro-kernel][first term][half][channel][2].
PackedWeights HalvesContractor::pack(const Contraction& layer, const WeightPacker& packer) {
  const Index all = layer.groups * layer.group_channels;
  const Index terms = layer.taps * layer.depth;
  const Index vectors = vectors_per_half(layer);
  const Index at_once = channels_at_once(layer);
  const Buffer panel = allocate(packer.panel_floats() + kCell);
  std::fill_n(panel.get() + packer.panel_floats(), kCell, 0.0f);
  Buffer packed = allocate(ceil_div(all, kHalf) * vectors * kCell);
  for (Index channel = 0; channel < all; channel += kHalf) {
    if (channel % kCell == 0) packer.pack_panel(channel / kCell, 0, panel.get());
    const Index first = channel / at_once * at_once;
    const Index halves = ceil_div(std::min(at_once, all - first), kHalf);
    float* to = packed.get() + (first / kHalf * vectors + (channel - first) / kHalf) * kCell;
    for (Index k = 0; k < terms; k += terms_per_vector(layer), to += halves * kCell) {
      const float* const from = panel.get() + k * kCell + channel % kCell;
      for (Index c = 0; c < kHalf; ++c) to[2 * c] = from[c], to[2 * c + 1] = from[kCell + c];
    }
  }
  return {.data = std::move(packed)};
}

HalvesContractor::HalvesContractor(const TileLayout& layout, const Stage& stage,
                                   const ContractionOperands& operands)
    : DirectContractor(layout, stage, operands, operands.packed, stage.layer().groups > 1 ? 2 : 1) {
}

void HalvesContractor::gate_halves() {
  const Index per_vector = ceil_div(contraction_.group_channels, kHalf) * kCell;
  float* const gated = room_for_gated(vectors_per_half(contraction_) * per_vector);
  if (gated == nullptr) return;
  const std::span<const float> gate = gates();
  for (Index k = 0, at = 0; k < contraction_.depth; k += terms_per_vector(contraction_)) {
    const std::array<float, 4> factors = {gate[k], gate[k + 1], gate[k], gate[k + 1]};
    for (const Index end = at + per_vector; at < end; at += length(factors)) {
#pragma omp simd
      for (int i = 0; i < length(factors); ++i) gated[at + i] = packed_[at + i] * factors[i];
    }
  }
  packed_ = gated;
}

void HalvesContractor::fill(const Tile& tile) {
  gate_halves();
  phases_.move_to(tile.box);
  const int lane = layout_.lane_axis();
  const Range channels = tile.box[lane];
  const Index depth = contraction_.depth;
  const Index at_once = channels_at_once(contraction_);
  const Tensor addend = operands_.addend;
  const auto multiply = own_kernels<OwnKernels>(layout_.kernels()).multiply_halves;
  for (Index first = channels.begin; first < channels.end; first += at_once) {
    const Index end = std::min(first + at_once, channels.end);
    const Index at = (first - channels.begin) / kCell * tile.stride[lane];
    const Range groups = {first / contraction_.group_channels,
                          ceil_div(end, contraction_.group_channels)};
    Product product{.input = pack_input({groups.begin * depth, groups.end * depth}),
                    .weights = packed_ + first / kHalf * vectors_per_half(contraction_) * kCell,
                    .bias = operands_.bias.data() + first,
                    .out = tile.data + at,
                    .depth = depth,
                    .channels = static_cast<int>(end - first),
                    .out_per_slab = tile.stride[lane],
                    .addend = contraction_.finish.addend >= 0
                                  ? layout_.in_memory(tile.box, addend).data + at
                                  : nullptr,
                    .clamp = contraction_.finish.clamp,
                    .is_distant = !contraction_.through.empty()};
    for (const Phase& phase : phases_.all()) {
      phase.apply_to(product);
      multiply(product, contraction_.groups > 1);
    }
  }
}

}  // namespace tailfuse::cpu::direct
