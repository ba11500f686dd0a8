// Depthwise convolutions, and others whose groups are too narrow to fill a vector. Each lane
// multiplies an input of its own, where the direct method broadcasts one input to all.
#pragma once

#include "cpu/contraction/contractor.h"

namespace tailfuse::cpu::direct {

// The floats that one position of a lanewise contraction's packed input has for each input channel
// of a group. The groups at both ends may reach past the tile.
inline Index lanewise_pitch(const Stage& stage) {
  const Index beyond = 2 * (stage.contraction.value().group_channels - 1);
  return staggered(round_up(stage.tile[stage.lane_axis], kCell) + round_up(beyond, kCell));
}

class LanewiseContractor final : public Contractor {
 public:
  LanewiseContractor(const TileLayout& layout, const Stage& stage,
                     const ContractionOperands& operands)
      : layout_(layout),
        contraction_(stage.contraction.value()),
        operands_(operands),
        reader_(layout, operands.input),
        phases_(operands.phases, lanewise_pitch(stage)),
        pitch_(lanewise_pitch(stage)) {}

  void fill(const Tile& tile) override;

 private:
  const float* pack_input(Range channels);

  TileLayout layout_;
  const Contraction& contraction_;
  const ContractionOperands& operands_;
  Reader reader_;
  TilePhases phases_;
  Index pitch_;
  Scratch input_;  // [position][input channel of a group][output channel]
  Index cleared_ = 0;
  Scratch groups_;
};

}  // namespace tailfuse::cpu::direct
