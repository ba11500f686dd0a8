// One block of a linear layer's output, into which Strassen's products are added.
#pragma once

#include <span>

#include "cpu/contraction/streamed/kernels.h"
#include "cpu/contraction/streamed/operand.h"
#include "cpu/dispatch.h"

namespace tailfuse::cpu::streamed {

inline constexpr Index kSquareFloats = Index{kCell} * kCell;

// 16 rows by 16 columns of a part, counted in slabs.
struct Square {
  Index row = 0;
  Index column = 0;
};

class BlockResult {
 public:
  BlockResult(const Kernels& kernels, bool mixes, const BlockOperand& x, const BlockOperand& w)
      : own_(own_kernels<OwnKernels>(kernels)), mixes_(mixes), x_(x), w_(w) {}

  // `y` is [slab of 16 columns][row][16], with the operands' padding.
  void start(float* y, std::span<const float> bias);

  float* place_of(const Part& part, Square square) const;
  // `sums` is [column][row].
  void add(const StrassenProduct& product, Square square, const float* sums);

  // The largest value in any product that went into these rows.
  float peak(Range rows) const;

 private:
  const OwnKernels& own_;
  bool mixes_;
  const BlockOperand& x_;
  const BlockOperand& w_;
  float* y_ = nullptr;
  std::span<const float> bias_;
  std::vector<float> peaks_;  // A cell for each row of a part.
};

class BlockProducts {
 public:
  virtual ~BlockProducts() = default;

  // Adds all products to `y`. For Strassen's screen, it measures w on the way.
  virtual void multiply(BlockResult& y) = 0;
};

}  // namespace tailfuse::cpu::streamed
