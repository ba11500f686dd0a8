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

  // Each of `rows` is contiguous. The parts are padded with zeros to whole cells.
  void reset(std::vector<const float*> rows);

  Index rows() const { return length(rows_); }
  Index padded_rows() const { return parts_ * part_rows_; }
  Index part_rows() const { return part_rows_; }
  Index part_depth() const { return part_depth_; }

  // The sum of some parts over one stretch of their depth, which is whole cells.
  class Sum {
   public:
    Sum(StrassenOperand& operand, const Parts& parts, Range depth);

    // Lists where a row's terms are, at `pieces`. Returns the end of the list.
    const float** list(Index row, const float** pieces) const {
      for (int t = 0; t < count_; ++t) {
        if (row < sources_[t].rows) *pieces++ = sources_[t].starts[row] + sources_[t].first;
      }
      return pieces;
    }
    void write(Index row, float* out, Index out_per_cell) const;
    // Adds these pieces to the energies of their rows.
    void measure(Index row) const;

   private:
    struct Source {
      const float* const* starts;
      Index rows;  // Later ones are padding.
      Index first;
      Index size;
      float sign;
    };

    StrassenOperand& operand_;
    Index depth_;
    int count_ = 0;
    std::array<Source, kMostTerms> sources_;
  };

  // Energies are measured all at once, or else by sums, while the pieces are in cache anyway.
  void measure_all();
  // The largest energy among the rows that get mixed with these. It is NaN if that is too large for
  // one of them to keep its accuracy.
  float mixed_energy(Range rows) const;

 private:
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
