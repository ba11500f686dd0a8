// Depthwise convolutions, and others whose groups are too narrow to fill a vector. Each lane
// multiplies an input of its own, where the direct method broadcasts one input to all.
#pragma once

#include "cpu/contractor.h"

namespace tailfuse::cpu {

class LanewiseContractor final : public Contractor {
 public:
  LanewiseContractor(const TileLayout& layout, const plan::Stage& stage,
                     const ContractionOperands& operands)
      : layout_(layout),
        contraction_(stage.contraction.value()),
        operands_(operands),
        reader_(layout, operands.input),
        phases_(operands.phases),
        pitch_(lanewise_pitch(stage)) {}

  void fill(const Tile& tile) override;

 private:
  const float* pack_input(Range channels);

  TileLayout layout_;
  const plan::Contraction& contraction_;
  const ContractionOperands& operands_;
  Reader reader_;
  TilePhases phases_;
  Index pitch_;
  Scratch input_;  // [position][input channel of a group][output channel]
  Index cleared_ = 0;
  Scratch groups_;
};

}  // namespace tailfuse::cpu
