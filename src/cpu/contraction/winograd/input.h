// A tile's input at Winograd's points: [turn][point][slice][slab of 16 channels][row][16], with the
// points of the last axis outermost. The products read a turn from end to end, which the hardware
// follows better than any prefetching. For paired products, each slice starts with its notes.
#pragma once

#include "cpu/contraction/paired/kernels.h"
#include "cpu/contraction/winograd/kernels.h"
#include "cpu/contraction/winograd/patch_grid.h"
#include "cpu/tile/reader.h"

namespace tailfuse::cpu::winograd {

class PatchInput {
 public:
  PatchInput(const TileLayout& layout, const OwnKernels& own, const paired::OwnKernels* pairs,
             Index depth, const Form& form, const IntakeOperands& input)
      : layout_(layout),
        own_(own),
        pairs_(pairs),
        depth_(depth),
        form_(form),
        reader_(layout, input) {}

  // With several `samples`, the grid is that of the first.
  void transform(const PatchGrid& grid, Index group, Index samples);
  // Lists what the grid will read, for the products before it to prefetch.
  void expect(const PatchGrid& grid);
  Stretches* stretches() { return &stretches_; }
  void forget() {
    footprint_ = {};
    stretches_ = {};
  }

  // Those of a turn, at its first point and slice.
  paired::CellRows<float> rows(const PatchGrid& grid, Index turn) const;
  Index per_point() const { return per_point_; }
  Index per_slice() const { return per_slice_; }
  Index per_slab() const { return per_slab_; }
  // For each position of the padded box, the sum over its channels of x^4. Only zeros make 0.
  const float* energies(Index sample) const { return &energies_[sample * positions_]; }

 private:
  using Footprint = std::array<std::array<Index, 3>, kMaxRank>;

  // The input, as far as it is transformed.
  struct Cells {
    const float* data = nullptr;
    Strides stride{};
    Index points = 1;
    Index per_point = 0;
  };

  void clear_padding(const PatchGrid& grid, Index channels, float* cells);
  void pack(const PatchGrid& grid, Range channels, float* cells);
  Range lanes_of(Index sample) const;
  void find_blanks(Range positions);
  void mark_underflows(const float* cells);
  void transform_slab(const PatchGrid& grid, const float* cells, Index slab);
  void finish_slab(const PatchGrid& grid, int along, const Cells& from, Index slab);
  void equalise(const PatchGrid& grid, Index turn);

  TileLayout layout_;
  const OwnKernels& own_;
  const paired::OwnKernels* pairs_;  // Null for plain products.
  Index depth_;
  const Form& form_;
  Reader reader_;
  float* data_ = nullptr;
  Index per_point_ = 0;
  Index per_slice_ = 0;
  Index per_slab_ = 0;
  Index per_turn_ = 0;
  Index samples_ = 1;
  Index positions_ = 0;  // With those that fill up the last 16.
  Index note_pitch_ = 0;
  std::vector<Index> starts_;  // Of each row, before the last transform.
  std::vector<float> energies_;
  std::vector<Index> blanks_;  // The positions that have had only zeros so far.
  Scratch cells_;
  Footprint footprint_{};  // Of the input in cells_,
  Index channels_ = 0;     // and its lanes there.
  std::array<Scratch, 2> between_;
  Scratch result_;
  std::vector<const float*> expected_;
  Stretches stretches_;
};

}  // namespace tailfuse::cpu::winograd
