// One block's rows of x, or of w, as the parts that Strassen's algorithm sums.
#pragma once

#include "cpu/accuracy.h"
#include "cpu/tile.h"
#include "plan/strassen.h"

namespace tailfuse::cpu {

class StrassenOperand {
 public:
  using Parts = std::vector<plan::Part>;

  StrassenOperand(const Kernels& kernels, int levels, Index depth);

  // Each of `rows` is contiguous. The parts are padded with zeros to a multiple of `granule` rows.
  void reset(std::vector<const float*> rows, Index granule);

  Index part_rows() const { return part_rows_; }
  Index part_depth() const { return part_depth_; }

  // Writes whole cells of one row of the parts' sum, `out_step` apart.
  void sum(const Parts& parts, Index row, Range depth, float* out, Index out_step);
  // Adds where that would read.
  void list_pieces(const Parts& parts, Index row, Range depth,
                   std::vector<const float*>& pieces) const;

  // Energies are measured in whole rows, or piece by piece while those are in cache anyway.
  float measure(Index row);
  void measure(const Parts& parts, Index row, Range depth);
  // The largest energy among the rows that get mixed with these. It is NaN if that is too large for
  // one of them to keep its accuracy.
  float mixed_energy(Range rows) const;

 private:
  struct Piece {
    const float* data = nullptr;
    Index size = 0;
  };

  Piece piece(const plan::Part& part, Index row, Range depth) const;

  const Kernels& kernels_;
  Index depth_;
  Index parts_;  // Along each side.
  Index part_depth_;
  Index part_rows_ = 0;
  std::vector<const float*> rows_;
  std::vector<float> energies_;
  std::vector<float> padded_;
};

}  // namespace tailfuse::cpu
