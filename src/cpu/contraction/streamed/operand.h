// One block's rows of x, or of w, as the parts that Strassen's algorithm sums.
#pragma once

#include <optional>

#include "cpu/accuracy/energy.h"
#include "cpu/contraction/streamed/kernels.h"
#include "cpu/contraction/streamed/strassen.h"
#include "cpu/tile/tile.h"

namespace tailfuse::cpu::streamed {

class BlockOperand {
 public:
  using Parts = std::vector<Part>;

  BlockOperand(const Kernels& kernels, int levels, Index depth);

  // Takes these indices along all axes but the last, which is contiguous. The parts are padded with
  // zeros to whole cells.
  void reset(Tensor tensor, std::span<const Range> indices);

  Index rows() const { return length(rows_); }
  // For prefetching rows that are evenly spaced: the floats that take as much room as so many
  // elements, and those from one row to the next.
  Index in_floats(Index elements) const { return data_.in_floats(elements); }
  Index pitch() const { return rows() > 1 ? in_floats(rows_[1] - rows_[0]) : 0; }
  Index padded_rows() const { return parts_ * part_rows_; }
  Index part_rows() const { return part_rows_; }
  Index part_depth() const { return part_depth_; }

  // The sum of some parts over one stretch of their depth, which is whole cells.
  class Sum {
   public:
    Sum(BlockOperand& operand, const Parts& parts, Range depth);

    int terms() const { return count_; }
    // Where one term of a row starts, for prefetching. Null if it is padding, or there are fewer
    // terms.
    const float* term(Index t, Index row) const {
      return t < count_ && row < sources_[t].rows
                 ? (operand_.data_ + sources_[t].starts[row] + sources_[t].first).floats()
                 : nullptr;
    }
    void write(Index row, float* out) const;
    // The row where it lies, if it is one whole term of floats, and otherwise written to `spare`.
    const float* find(Index row, float* spare) const {
      const float* first = term(0, row);
      if (first != nullptr && count_ == 1 && sources_[0].size == depth_ && sources_[0].sign > 0 &&
          operand_.data_.holds_floats())
        return first;
      write(row, spare);
      return spare;
    }
    // Two terms for the first of these rows, unless the sum has more, or any that need a copy.
    std::optional<std::array<Term, 2>> as_two(Range rows) const;
    // Adds these pieces to the energies of their rows.
    void measure(Index row) const;

   private:
    struct Source {
      const Index* starts;
      Index rows;  // Later ones are padding.
      Index first;
      Index size;
      float sign;
    };

    BlockOperand& operand_;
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
  void measure(Index row, Index first, Index count);

  const Kernels& kernels_;
  const OwnKernels& own_;
  Index depth_;
  Index parts_;  // Along each side.
  Index part_depth_;
  Index part_rows_ = 0;
  Address data_;
  std::vector<Index> rows_;
  std::vector<float> energies_;
  std::vector<float> padded_;
};

}  // namespace tailfuse::cpu::streamed
