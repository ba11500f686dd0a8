// Strassen's products for one block of a linear layer's output.
//
// The weights are the larger operand and come from memory several times over. So their sums are
// made just before use, a few rows at a time, and are the side that the micro-kernel broadcasts,
// which needs no transposing. The sums of x lie in the lanes.
#pragma once

#include <span>

#include "cpu/strassen_operand.h"

namespace tailfuse::cpu {

class StrassenBlock {
 public:
  StrassenBlock(const Kernels& kernels, const plan::Contraction& contraction, StrassenOperand& x,
                StrassenOperand& w)
      : kernels_(kernels),
        products_(plan::strassen_products(contraction.strassen_levels)),
        panel_blocks_(contraction.blocks_at_once),
        x_(x),
        w_(w) {}

  // Fills `y`: [block of 16 columns][row][16], with the operands' padding. It measures w on the
  // way.
  void multiply(float* y, std::span<const float> bias);

  // The largest value in any product that went into these rows.
  float peak(Range rows) const;

 private:
  using Sum = StrassenOperand::Sum;

  // One product over one stretch of the depth.
  struct Pass {
    const plan::StrassenProduct* product = nullptr;
    Range depth{};
  };

  struct WeightSums {
    Sum all;
    Sum unmeasured;
  };

  void lay_out();
  Pass after(const Pass& pass) const;
  void run(const Pass& pass, const Pass& next);
  void sum_x(const Sum& sum, Range rows, Index depth);
  WeightSums weight_sums(const Pass& pass) const;
  void sum_w(const WeightSums& sums, Index first, Range rows);
  float* place_of(const plan::Part& part, Index block) const;
  void add_to_y(const Pass& pass, Index row_block, Index column_block);

  const Kernels& kernels_;
  const std::vector<plan::StrassenProduct>& products_;
  Index panel_blocks_;
  StrassenOperand& x_;
  StrassenOperand& w_;
  float* y_ = nullptr;
  std::span<const float> bias_;

  RowSplit split_;  // Of a part's rows of w.
  std::vector<CellRun> runs_;
  std::vector<float> peaks_;  // A cell for each row of a part.
  Scratch work_;
  float* x_sum_ = nullptr;  // [block of 16 rows][depth][16]
  float* next_x_sum_ = nullptr;
  float* x_rows_ = nullptr;  // [16][depth]
  float* w_sum_ = nullptr;   // [depth / 16][row of a chunk][16]
  float* next_w_sum_ = nullptr;
  float* product_ = nullptr;  // [block of 16 rows][column][16]
};

}  // namespace tailfuse::cpu
