// Winograd's algorithm works on each axis alone, so one mechanism covers 1-3D, any small number of
// taps, and the phases of a transposed convolution. For each point, the micro-kernel multiplies
// transformed inputs by transformed weights. The results are transformed back into the tile.
#pragma once

#include "cpu/contraction/winograd/forms.h"

namespace tailfuse::cpu::winograd {

class Winograd final : public Method {
 public:
  Winograd(const Stage& stage, Form form);

  std::string describe(const Stage& stage) const override;
  Cost cost(const Stage& stage, const Piece& tile) const override;
  double rough_cycles(const Stage& stage, const Machine& machine) const override;
  // Weights at the points: [slab of outputs][slots][direct tap][input channel][16], with the slots
  // of the last axis outermost.
  PackedWeights pack(const Stage& stage, const WeightPacker& packer, int threads) const override;
  Index floats_per_slab(const Stage& stage) const;
  std::unique_ptr<Contractor> contractor(const TileLayout& layout, const Stage& stage,
                                         const ContractionOperands& operands) const override;

  const Form& form() const { return form_; }

 private:
  Form form_;
};

}  // namespace tailfuse::cpu::winograd
