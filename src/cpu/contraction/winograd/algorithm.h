// Winograd's algorithm works on each axis alone, so one mechanism covers 1-3D, any small number of
// taps, and the phases of a transposed convolution. For each point, the micro-kernel multiplies
// transformed inputs by transformed weights. The results are transformed back into the tile.
#pragma once

#include "cpu/contraction/winograd/forms.h"
#include "cpu/tile/scratch.h"

namespace tailfuse::cpu::winograd {

class Winograd final : public Method {
 public:
  // With a `pair_width`, which is that of a vector, its products are paired.
  Winograd(const Schedule& plan, const Stage& stage, Form form, int pair_width);

  std::string describe(const Stage& stage) const override;
  Cost cost(const Stage& stage, const Piece& tile) const override;
  double rough_cycles(const Stage& stage, const Machine& machine) const override;
  // Weights at the points: [slab of outputs][slots][direct tap][input channel][16], with the slots
  // of the last axis outermost. For paired products, a head comes before each tap's channels.
  // Without Loops::packs_ahead it finds only their gains, and each tile packs its own slabs. Those
  // then need not pass from core to core, or through memory.
  PackedWeights pack(const Stage& stage, const WeightPacker& packer, int threads) const override;
  void pack_slab(const Stage& stage, const WeightPacker& packer, Index slab, float* out,
                 Scratch& spare) const;
  Index floats_per_tap(const Stage& stage) const;
  Index floats_per_slab(const Stage& stage) const;
  std::unique_ptr<Contractor> contractor(const TileLayout& layout, const Stage& stage,
                                         const ContractionOperands& operands) const override;

  const Form& form() const { return form_; }
  const Window& window() const { return window_; }
  bool pairs() const { return pairs_; }
  // Whether the last two output transforms run as one.
  bool has_squares() const { return has_squares_; }

 private:
  Form form_;
  Window window_;
  bool pairs_;
  bool has_squares_;
};

}  // namespace tailfuse::cpu::winograd
