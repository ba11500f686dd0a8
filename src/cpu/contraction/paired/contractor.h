// Paired products on a tile. For each pass it packs the rows, which then wait in L2 while one panel
// of weights after another lies in L1. A convolution's row is all that one output position reads.
//
// A chunk of rows or a panel that fails the screen is multiplied plainly, from the same operands.
#pragma once

#include "cpu/contraction/direct/contractor.h"
#include "cpu/contraction/paired/panels.h"

namespace tailfuse::cpu::paired {

class PairContractor final : public direct::DirectContractor {
 public:
  PairContractor(const TileLayout& layout, const Stage& stage, const ContractionOperands& operands);

  void fill(const Tile& tile) override;
  void restart() override;

 private:
  void place_rows();
  void take_room();
  void pack_rows(const float* input, Index pass);
  // The slabs that hold the two vectors of channels from `first` on.
  Range slabs_of(Index first) const;
  void find_panels(PairedProduct& product, Index first, Index pass);
  Fetches fetches_for(Index first, Index pass) const;

  const OwnKernels& own_;
  Passes passes_;
  Index width_;  // Of a vector.

  const std::vector<Phase>* placed_ = nullptr;  // Whose rows the next three describe.
  RowSplit split_;
  std::vector<Index> starts_;
  std::vector<Index> outs_;

  Scratch row_floats_;
  PackedRows rows_;
  std::optional<Box> rows_box_;      // What they hold, if there is only one pass.
  std::vector<std::uint8_t> pairs_;  // Whether each chunk passes the screen,
  Index failed_chunks_ = 0;          // and how many do not.
  std::vector<TermRun> runs_;
  std::optional<direct::DirectContractor> plain_;
};

}  // namespace tailfuse::cpu::paired
