// The products for one block of a linear layer's output: one, or Strassen's.
//
// The weights are the larger operand, so they are never packed. They stream from memory behind the
// products, a few rows at a time, and the micro-kernel broadcasts them from where they lie, or from
// sums made just before. The input is transposed instead, and lies in the lanes.
#pragma once

#include <span>

#include "cpu/contraction/paired/inside.h"
#include "cpu/contraction/streamed/kernels.h"
#include "cpu/contraction/streamed/operand.h"

namespace tailfuse::cpu::streamed {

// Up to so many rows are multiplied by dot products.
inline constexpr Index kMostDotRows = 8;

// Whether a pass over so many rows of x, and the next, are too large to wait in L2 for pairs. Their
// panels are then prefetched, and each serves many more rows of w.
inline bool streams_x(Index rows, Index l2_bytes) {
  return 4 * rows * kPassDepth * Index{sizeof(float)} > l2_bytes;
}

class BlockProducts {
 public:
  BlockProducts(const Kernels& kernels, int levels, bool pairs, Index sweep_depth, BlockOperand& x,
                BlockOperand& w);

  // Fills `y`: [slab of 16 columns][row][16], with the operands' padding. For Strassen's screen, it
  // measures w on the way.
  void multiply(float* y, std::span<const float> bias);

  // The largest value in any product that went into these rows.
  float peak(Range rows) const;

 private:
  using Sum = BlockOperand::Sum;

  // One product over one stretch of the depth, for all columns.
  struct Sweep {
    const StrassenProduct* product = nullptr;
    Range depth{};

    Index passes() const { return ceil_div(depth.size(), kPassDepth); }
    Range pass(Index i) const {
      return {depth.begin + i * kPassDepth,
              std::min(depth.begin + (i + 1) * kPassDepth, depth.end)};
    }
  };

  // Over one pass.
  struct WeightSums {
    Sum all;
    Sum unmeasured;
  };

  bool takes_dots() const { return pairs_ == nullptr && x_.rows() <= kMostDotRows; }
  Sweep after(const Sweep& sweep) const;
  void run(const Sweep& sweep, const Sweep& next);
  void multiply_pass(StreamedProduct& task, const Sweep& sweep, Index pass, Index first_column);
  void multiply_pairs(const Sweep& sweep, Index pass, Index first_column);
  void equalise_w(const WeightSums& sums, Index first, RowSplit split, Index depth);
  void list_fetches(Index pass, Index first_column, Index call);
  paired::CellRows<float> w_group(Index group) const;

  Index pair_slab(Index slab, Index pass) const;
  void prepare_x(const Sweep& sweep);
  void list_x(Range items);
  void sum_x(const Sweep& sweep, Range items);

  float* place_of(const Part& part, Index square) const;
  void add_to_y(const StrassenProduct& product, Range squares);

  const Kernels& kernels_;
  const OwnKernels& own_;
  const paired::OwnKernels* pairs_;  // Null for plain products.
  const std::vector<StrassenProduct>& products_;
  Index sweep_depth_;
  Index panel_rows_;
  // The rows of w that the paired micro-kernel takes at once, and that lie together.
  Index group_ = paired::chunk_rows(kernels_.accumulators);
  bool streams_x_ = false;
  Index chunk_ = 0;  // The rows of w that go through the panels of x together.
  BlockOperand& x_;
  BlockOperand& w_;
  float* y_ = nullptr;
  std::span<const float> bias_;

  std::vector<WeightSums> w_sums_;
  std::vector<Sum> x_sums_;           // Of the next sweep.
  std::vector<const float*> pieces_;  // Of x and y, to prefetch during the current pass.
  std::vector<float> peaks_;          // A cell for each row of a part.
  paired::FetchList fetches_{kernels_.vector_width};
  Scratch work_;
  float* w_rows_ = nullptr;   // [row of a chunk][depth of a pass]
  float* x_rows_ = nullptr;   // [16][depth of a pass]
  float* w_cells_ = nullptr;  // For pairs, the same equalised, in groups.
  float* x_sum_ = nullptr;    // [panel][depth][row of the panel], or for pairs [pass][slab]
  float* next_x_sum_ = nullptr;
  float* product_ = nullptr;   // [slab of 16 columns][slab of 16 rows][column][row]
  Index per_column_slab_ = 0;  // For pairs, the slabs of rows are outermost.
  Index per_row_slab_ = 0;
};

}  // namespace tailfuse::cpu::streamed
