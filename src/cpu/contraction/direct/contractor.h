// The direct method on a tile. The fast methods fall back on it too.
//
// A tile first packs its input with channels innermost, because NCHW planes often lie a power of
// two apart and would share cache sets. Weights are prefetched during the products, and so is an
// input that is read in place with a stride. Prefetching other inputs only moves the stalls.
#pragma once

#include "cpu/contraction/contractor.h"

namespace tailfuse::cpu::direct {

class DirectContractor : public Contractor {
 public:
  // Without `packed`, each tile packs its own weights.
  DirectContractor(const TileLayout& layout, const Stage& stage,
                   const ContractionOperands& operands, const PackedWeights* packed,
                   Index per_channel = 1)
      : Contractor(layout, stage, operands),
        reader_(layout, operands.input),
        phases_(operands.phases, per_channel),
        multiply_(layout.kernels().multiply),
        panel_slabs_(layout.kernels().panel_slabs),
        panel_floats_(operands.packer.panel_floats()),
        packed_(packed != nullptr ? packed->data.get() : nullptr),
        fetches_input_(!contraction_.in_place.empty() && stage.steps[0].sliding.back().stride > 1 &&
                       stage.steps[0].sliding.back().mode == Sliding::Mode::forward) {}

  void fill(const Tile& tile) override;
  void restart() override;
  // Fills only `box`, which starts at a whole slab. The tile may have any strides.
  void fill_part(const Tile& tile, const Box& box);

 protected:
  void multiply_group(Index group, Range channels, float* out, Index out_per_slab);
  // Room for a copy of the packed weights times the gates, unless there are none or `packed_` is
  // one.
  float* room_for_gated(Index floats);
  void gate_panels();
  virtual const float* pack_input(Range channels);
  virtual void pack_panel(Index slab, Index depth_step, float* panel) {
    operands_.packer.pack_panel(slab, depth_step, panel);
  }

  Reader reader_;
  TilePhases phases_;
  void (*multiply_)(const Product&);
  Index panel_slabs_;
  Index panel_floats_;
  const float* packed_;
  bool fetches_input_;  // It reads in place with a stride, which the hardware does not follow.
  std::optional<Index> to_addend_;  // From a cell of the tile.
  Range latest_slabs_;
  Scratch input_;
  Box packed_box_{};  // What input_ holds.
  Scratch panel_;     // Or all weights, times the gates.
  Scratch spare_;
  Scratch part_;
};

class DotContractor final : public DirectContractor {
 public:
  using DirectContractor::DirectContractor;

  void fill(const Tile& tile) override;
};

// For channels that end in half a cell, and for groups of eight.
class HalvesContractor final : public DirectContractor {
 public:
  static PackedWeights pack(const Contraction& layer, const WeightPacker& packer);

  HalvesContractor(const TileLayout& layout, const Stage& stage,
                   const ContractionOperands& operands);

  void fill(const Tile& tile) override;

 private:
  void gate_halves();
};

// For depthwise convolutions, and others whose groups are too narrow to fill a vector. Its packed
// input is [position][input channel of a group][output channel].
class LanewiseContractor final : public DirectContractor {
 public:
  LanewiseContractor(const TileLayout& layout, const Stage& stage,
                     const ContractionOperands& operands);

  void fill(const Tile& tile) override;
  void restart() override {
    cleared_ = 0;
    DirectContractor::restart();
  }

 private:
  const float* spread_input(Range channels);

  Index pitch_;
  Index cleared_ = 0;
};

}  // namespace tailfuse::cpu::direct
