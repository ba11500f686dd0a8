// Multiplies every tap with every input that it meets.
#pragma once

#include "cpu/contractor.h"

namespace tailfuse::cpu {

class DirectContractor final : public Contractor {
 public:
  // Without `packed`, each tile packs its own weights.
  DirectContractor(const TileLayout& layout, const plan::Stage& stage,
                   const ContractionOperands& operands, const PackedWeights* packed)
      : layout_(layout),
        contraction_(stage.contraction.value()),
        operands_(operands),
        reader_(layout, operands.input),
        phases_(operands.phases),
        packed_(packed != nullptr ? packed->data.get() : nullptr) {}

  void fill(const Tile& tile) override;
  // Fills only `box`, which starts at a whole block. The tile may have any strides.
  void fill_part(const Tile& tile, const Box& box);

 private:
  void multiply_group(Index group, Range channels, float* out, Index out_per_block);
  void multiply_narrow(const Tile& tile);
  const float* pack_input(Range channels);

  TileLayout layout_;
  const plan::Contraction& contraction_;
  const ContractionOperands& operands_;
  Reader reader_;
  TilePhases phases_;
  const float* packed_;
  std::optional<Index> to_addend_;  // From a cell of the tile.
  Range latest_blocks_;
  Scratch input_;
  Box packed_box_{};  // What input_ holds.
  Scratch panel_;
  Scratch spare_;
  Scratch part_;
};

}  // namespace tailfuse::cpu
