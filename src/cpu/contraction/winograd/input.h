// A tile's input at Winograd's points: [point][slice][slab of 16 channels][row][16], with the
// points of the last axis outermost.
#pragma once

#include "cpu/contraction/paired/kernels.h"
#include "cpu/contraction/winograd/kernels.h"
#include "cpu/contraction/winograd/patch_grid.h"
#include "cpu/tile/reader.h"

namespace tailfuse::cpu::winograd {

class PatchInput {
 public:
  PatchInput(const TileLayout& layout, const OwnKernels& own, Index depth, const Form& form,
             const IntakeOperands& input)
      : layout_(layout), own_(own), depth_(depth), form_(form), reader_(layout, input) {}

  void transform(const PatchGrid& grid, Index group);
  void forget() { footprint_ = {}; }

  // Prepares the rows for paired products.
  void equalise(const PatchGrid& grid);
  paired::CellRows<float> rows(Index point, Index slice, Index first) const {
    return {data_ + point * per_point_ + slice * per_slice_ + first * kCell, per_slab_,
            notes_ + (point * slices_ + slice) * paired::kNotes * note_pitch_ + first, note_pitch_};
  }

  const float* data() const { return data_; }
  Index per_point() const { return per_point_; }
  Index per_slice() const { return per_slice_; }
  Index per_slab() const { return per_slab_; }
  // For each position of the padded box, the sum over its channels of x^4. Only zeros make 0.
  const float* energies() const { return energies_.data(); }

 private:
  using Footprint = std::array<std::array<Index, 3>, kMaxRank>;

  void clear_padding(const PatchGrid& grid, Index channels, float* cells);
  void pack(const PatchGrid& grid, Range channels, float* cells);
  void find_blanks(Index positions);
  void mark_underflows(const float* cells);
  void transform_slab(const PatchGrid& grid, const float* cells, float* result);

  TileLayout layout_;
  const OwnKernels& own_;
  Index depth_;
  const Form& form_;
  Reader reader_;
  float* data_ = nullptr;
  Index per_point_ = 0;
  Index per_slice_ = 0;
  Index per_slab_ = 0;
  Index slices_ = 0;
  Index note_pitch_ = 0;
  float* notes_ = nullptr;
  Scratch note_floats_;
  std::vector<float> energies_;
  std::vector<Index> blanks_;  // The positions that have had only zeros so far.
  Scratch cells_;
  Footprint footprint_{};  // Of the input in cells_,
  Index channels_ = 0;     // and its lanes there.
  std::array<Scratch, 2> between_;
  Scratch result_;
};

}  // namespace tailfuse::cpu::winograd
