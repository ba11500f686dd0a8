// Strassen's algorithm for a linear layer. It needs larger matrices than a tail's tiles, so it
// computes the block of a whole task when the first tile asks, and hands out tiles from that.
#pragma once

#include "cpu/direct.h"
#include "cpu/strassen_operand.h"

namespace tailfuse::cpu {

class StrassenContractor final : public Contractor {
 public:
  StrassenContractor(const TileLayout& layout, const plan::Stage& stage,
                     const ContractionOperands& operands);

  void fill(const Tile& tile) override;

 private:
  // One panel of weights, over all rows.
  struct Pass {
    Index product = 0;
    Range depth{};
    Range blocks{};
  };

  struct Sums {
    StrassenOperand::Sum x;
    StrassenOperand::Sum w;
    StrassenOperand::Sum new_w;

    Index first_w_row;
  };

  void start_block(const Box& box);
  bool looks_hopeless();
  void multiply_block();
  Pass after(Pass pass) const;
  Sums sums_for(const Pass& x, const Pass& w);
  void sum_x(const Sums& sums, Range rows);
  void sum_w(const Sums& sums, Range rows);
  void multiply(const Pass& pass);
  float* place_of(const plan::Part& part, Index block, Index row) const;
  void add_to_block(const Pass& pass, Range rows);
  void repair();
  bool piece_passes(const Box& box) const;

  TileLayout layout_;
  const plan::Stage& stage_;
  const plan::Contraction& contraction_;
  const ContractionOperands& operands_;
  const std::vector<plan::StrassenProduct>& products_;
  double most_energy_product_;
  DirectContractor direct_;

  Tile block_;

  StrassenOperand x_;
  StrassenOperand w_;
  RowSplit split_;
  std::vector<Index> x_places_;  // Of each row in the sum.
  std::vector<CellRun> runs_;

  std::vector<const float*> upcoming_;
  std::vector<float> peaks_;  // A cell for each row of a part: its largest products.
  Scratch block_cells_;
  Scratch work_;
  float* x_sum_ = nullptr;  // [chunk of rows][depth / 16][row][16]
  float* next_x_sum_ = nullptr;
  float* next_w_rows_ = nullptr;  // [row][depth]
  float* w_sum_ = nullptr;        // [block][depth][16]
  float* product_ = nullptr;      // [block][row][16]
};

}  // namespace tailfuse::cpu
