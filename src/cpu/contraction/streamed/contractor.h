// A linear layer with streamed weights, and with any levels of Strassen's algorithm. It needs
// larger matrices than a tail's tiles, so it computes the block of a whole task when the first tile
// asks, and hands out tiles from that.
//
// Strassen mixes rows of x, and rows of w, so it screens them: the error has to
// stay within the layer's budget, and no row may be far smaller than one that it is mixed with.
#pragma once

#include "cpu/contraction/direct/contractor.h"
#include "cpu/contraction/streamed/result.h"

namespace tailfuse::cpu::streamed {

class BlockContractor final : public Contractor {
 public:
  BlockContractor(const TileLayout& layout, const Stage& stage, const ContractionOperands& operands,
                  int levels, bool pairs);

  void fill(const Tile& tile) override;
  void restart() override {
    block_ = {};
    direct_.restart();
  }

 private:
  void compute_block(const Box& box);
  void find_rows();
  bool looks_hopeless() const;
  void repair();
  bool piece_passes(const Box& box) const;

  bool mixes_;
  double size_per_product_;
  direct::DirectContractor direct_;
  BlockOperand x_;
  BlockOperand w_;
  BlockResult result_;
  std::unique_ptr<BlockProducts> products_;
  Tile block_;
  Scratch block_cells_;
};

}  // namespace tailfuse::cpu::streamed
