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
  std::array<SquarePart, kMostTerms> parts;
  Index count = 0;
  for (const Part& part : product.y) {
    const Index column = part.column * w_.part_rows() + square.column * kCell;
    parts[count++] = {place_of(part, square), part.sign, !part.is_first,
                      part.is_last && column < length(bias_) ? &bias_[column] : nullptr};
  }
  // The micro-kernel skips vectors that hold only padding.
  own_.add_square({.sums = sums,
                   .rows = std::clamp<Index>(x_.rows() - square.row * kCell, 0, kCell),
                   .peaks = mixes_ ? &peaks_[square.row * kSquareFloats] : nullptr,
                   .parts = parts.data(),
                   .part_count = count});
}

float BlockResult::peak(Range rows) const {
  EnergyRange range;
  for (Index row = rows.begin; row < rows.end; ++row) {
    for (int lane = 0; lane < kCell; ++lane) range.add(peaks_[row % x_.part_rows() * kCell + lane]);
  }
  return range.most();
}

}  // namespace tailfuse::cpu::streamed
