#include "cpu/contraction/streamed/result.h"

namespace tailfuse::cpu::streamed {

void BlockResult::start(float* y, std::span<const float> bias) {
  y_ = y;
  bias_ = bias;
  peaks_.assign(x_.part_rows() * kCell, 0);
}

float* BlockResult::place_of(const Part& part, Square square) const {
  const Index column = part.column * w_.part_rows() + square.column * kCell;
  return y_ + column * x_.padded_rows() + part.row * x_.part_rows() * kCell +
         square.row * kSquareFloats;
}

void BlockResult::add(const StrassenProduct& product, Square square, const float* sums) {
  alignas(64) std::array<float, kSquareFloats> turned;
  kernels_.copy({.out = turned.data(),
                 .in = {sums},
                 .outer = {kCell, {kCell, 1}},
                 .inner = {kCell, {1, kCell}}});
  // The micro-kernel skips vectors that hold only padding.
  const Index made = std::min<Index>(x_.rows() - square.row * kCell, kCell);
  std::fill(turned.begin() + made * kCell, turned.end(), 0.0f);
  if (mixes_) kernels_.raise_peaks(&peaks_[square.row * kSquareFloats], turned.data(), kCell);
  for (const Part& part : product.y) {
    float* y = place_of(part, square);
    const std::array<Term, 2> terms = {Term{turned.data(), part.sign}, Term{y, 1}};
    kernels_.combine(y, terms.data(), part.is_first ? 1 : 2, kCell);
    const Index column = part.column * w_.part_rows() + square.column * kCell;
    if (!part.is_last || column >= length(bias_)) continue;
    kernels_.map[static_cast<int>(ir::Op::add)](
        {.out = y, .in = {y, &bias_[column]}, .inner = {kCell, {kCell, kCell}}});
  }
}

float BlockResult::peak(Range rows) const {
  EnergyRange range;
  for (Index row = rows.begin; row < rows.end; ++row) {
    for (int lane = 0; lane < kCell; ++lane) range.add(peaks_[row % x_.part_rows() * kCell + lane]);
  }
  return range.most();
}

}  // namespace tailfuse::cpu::streamed
