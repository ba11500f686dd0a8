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
  // A tile's input over one pass.
  struct PassRows {
    PackedRows rows;
    std::vector<Outliers> outliers;
    std::vector<std::uint8_t> has_outliers;  // For each chunk,
    std::vector<std::uint8_t> pairs;         // as is whether it passes the screen.
    Index failed_chunks = 0;
  };

  // For two vectors of channels from `first` on. Returns the chunks that it has not paired.
  Index multiply(const Tile& tile, Index first, Index pass, const Fetches& fetches);
  void place_rows();
  void take_room();
  void pack_rows(const float* input, Index pass);
  // The slabs that hold the two vectors of channels from `first` on.
  Range slabs_of(Index first) const;
  // Returns whether they pass the screen.
  bool find_panels(PairedProduct& product, Index first, Index pass);
  Fetches fetches_for(Index first, Index pass) const;

  const OwnKernels& own_;
  Passes passes_;
  Index width_;                    // Of a vector.
  const float* addend_ = nullptr;  // The tile's.

  const std::vector<Phase>* placed_ = nullptr;  // Whose rows the next three describe.
  RowSplit split_;
  std::vector<Index> starts_;
  std::vector<Index> outs_;

  Scratch row_floats_;
  std::vector<PassRows> held_;   // For as many passes as a panel goes through at once.
  std::optional<Box> rows_box_;  // What they hold, if those are all.
  std::vector<TermRun> runs_;
  std::optional<direct::DirectContractor> plain_;
};

}  // namespace tailfuse::cpu::paired
