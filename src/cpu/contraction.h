// Fills a tile with a linear layer's or a convolution's output.
#pragma once

#include "cpu/phases.h"
#include "cpu/weights.h"

namespace tailfuse::cpu {

// What the threads of one call share.
struct ContractionOperands {
  Tensor input;
  WeightPacker packer;
  const float* packed = nullptr;  // Null where each tile packs its own weights.
  const float* bias = nullptr;    // Padded to whole blocks.
  PhaseTable* phases = nullptr;
};

// One thread's part.
class Contractor {
 public:
  Contractor(const TileLayout& layout, const plan::Stage& stage,
             const ContractionOperands& operands)
      : layout_(layout), contraction_(stage.contraction.value()), operands_(operands) {}

  // `tile` is dense.
  void fill(const Tile& tile);

 private:
  void multiply_group(Index group, Range channels, float* out, Index out_per_block);
  const float* pack_input(Range channels);

  TileLayout layout_;
  const plan::Contraction& contraction_;
  const ContractionOperands& operands_;
  Box input_box_{};
  const std::vector<Phase>* phases_ = nullptr;
  PhaseTable::Key phases_key_{};
  Scratch input_;
  Box packed_box_{};  // What input_ holds.
  Scratch panel_;
  Scratch spare_;
};

}  // namespace tailfuse::cpu
