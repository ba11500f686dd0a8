// The plain products for one block of a linear layer's output: one, or Strassen's.
//
// The weights are the larger operand, so they are never packed. They stream from memory behind the
// products, a few rows at a time, and the micro-kernel broadcasts them from where they lie, or from
// sums made just before. The input is transposed instead, and lies in the lanes.
#pragma once

#include "cpu/contraction/streamed/kernels.h"
#include "cpu/contraction/streamed/result.h"

namespace tailfuse::cpu::streamed {

// Up to so many rows are multiplied by dot products.
inline constexpr Index kMostDotRows = 8;

class PlainProducts final : public BlockProducts {
 public:
  PlainProducts(const Kernels& kernels, int levels, Index sweep_depth, BlockOperand& x,
                BlockOperand& w);

  void multiply(BlockResult& y) override;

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

  bool takes_dots() const { return x_.rows() <= kMostDotRows; }
  Sweep after(const Sweep& sweep) const;
  void run(const Sweep& sweep, const Sweep& next, BlockResult& y);
  void multiply_pass(StreamedProduct& task, const Sweep& sweep, Index pass, Index first_column);

  void prepare_x(const Sweep& sweep);
  void list_x(Range items);
  void sum_x(const Sweep& sweep, Range items);

  Square square_at(Index number) const;
  void add_to(BlockResult& y, const StrassenProduct& product, Range squares) const;

  const Kernels& kernels_;
  const OwnKernels& own_;
  const std::vector<StrassenProduct>& products_;
  Index sweep_depth_;
  Index panel_rows_;
  Index chunk_;  // The rows of w that go through the panels of x together.
  BlockOperand& x_;
  BlockOperand& w_;

  std::vector<WeightSums> w_sums_;
  std::vector<Sum> x_sums_;           // Of the next sweep.
  std::vector<const float*> pieces_;  // Of x and y, to prefetch during the current pass.
  Scratch work_;
  float* w_rows_ = nullptr;  // [row of a chunk][depth of a pass]
  float* x_rows_ = nullptr;  // [16][depth of a pass]
  float* x_sum_ = nullptr;   // [panel][depth][row of the panel]
  float* next_x_sum_ = nullptr;
  float* product_ = nullptr;  // [slab of 16 columns][slab of 16 rows][column][row]
  Index per_column_slab_ = 0;
};

}  // namespace tailfuse::cpu::streamed
