// A tile's input at Winograd's points: [point][slice][block of 16 channels][row][16], with the
// points of the last axis outermost.
#pragma once

#include "cpu/patch_grid.h"
#include "cpu/reader.h"

namespace tailfuse::cpu {

class WinogradInput {
 public:
  WinogradInput(const TileLayout& layout, const plan::Stage& stage, const HeadOperands& input)
      : layout_(layout), contraction_(stage.contraction.value()), reader_(layout, input) {}

  void transform(const PatchGrid& grid, Index group);

  const float* data() const { return data_; }
  Index per_point() const { return per_point_; }
  Index per_slice() const { return per_slice_; }
  Index per_block() const { return per_block_; }
  // For each position of the padded box, the sum over its channels of x^4. Only zeros make 0.
  const float* energies() const { return energies_.data(); }

 private:
  using Footprint = std::array<std::array<Index, 3>, kMaxRank>;

  void clear_padding(const PatchGrid& grid, Index channels, float* cells);
  void pack(const PatchGrid& grid, Range channels, float* cells);
  void find_blanks(Index positions);
  void mark_underflows(const float* cells);
  void transform_block(const PatchGrid& grid, const float* cells, float* result);

  TileLayout layout_;
  const plan::Contraction& contraction_;
  Reader reader_;
  float* data_ = nullptr;
  Index per_point_ = 0;
  Index per_slice_ = 0;
  Index per_block_ = 0;
  std::vector<float> energies_;
  std::vector<Index> blanks_;  // The positions that have had only zeros so far.
  Scratch cells_;
  Footprint footprint_{};  // Of the input in cells_,
  Index channels_ = 0;     // and its lanes there.
  std::array<Scratch, 2> between_;
  Scratch result_;
};

}  // namespace tailfuse::cpu
