// Weights in the micro-kernel's order: [slab of 16 outputs][depth step][tap][input channel][16].
#pragma once

#include "budget/gains.h"
#include "cpu/tile/tile.h"

namespace tailfuse::cpu {

struct PackedWeights {
  Buffer data{};
  // For a screen. For each channel, it bounds an output's square over the root of an
  // input's energy.
  std::vector<double> gains{};
  bool is_finite = true;  // Only the methods that multiply padding find out.
};

class WeightPacker {
 public:
  WeightPacker(const Kernels& kernels, const ir::Graph& graph, const Stage& stage, Tensor weights);

  const Kernels& kernels() const { return kernels_; }
  Tensor weights() const { return weights_; }
  void move_to(Address data) { weights_.data = data; }
  Index outputs() const { return contraction_.groups * contraction_.group_channels; }
  Index slabs() const { return ceil_div(outputs(), kCell); }
  bool worth_sharing() const { return slabs() * contraction_.taps * contraction_.depth >= 1024; }
  Index depth_steps() const { return ceil_div(contraction_.depth, contraction_.depth_step); }
  // A panel is one slab of outputs over one depth step.
  Index panel_floats() const { return contraction_.taps * contraction_.depth_step * kCell; }

  void pack_panel(Index slab, Index depth_step, float* panel) const;
  // Makes [tap][pitch][16] from these input channels of a group.
  void pack_channels(Index slab, Range channels, Index pitch, float* panel) const;
  PackedWeights pack_all(int threads) const;
  bool are_finite(const float* packed, Index floats) const;

  // Both are equal for two packers that make the same bytes, as long as the weights do not change.
  Shape layer() const;
  Shape form() const;

 private:
  void pack_lanes(float* panel, Index pitch, Address from, Index channels, Index lanes) const;

  const Kernels& kernels_;
  const Contraction& contraction_;
  const Shape& shape_;
  Tensor weights_;
  bool transposed_;
};

}  // namespace tailfuse::cpu
