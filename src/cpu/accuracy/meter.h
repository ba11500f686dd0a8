// Reads the sizes of a gauge's value, piece by piece. The result does not depend on the pieces.
#pragma once

#include "budget/gains.h"
#include "cpu/tile/reader.h"

namespace tailfuse::cpu {

class Meter {
 public:
  Meter(const Kernels& kernels, const Shape& shape, int axis);

  void read(const TileLayout& layout, const Tile& tile, budget::Sizes& sizes) const;
  budget::Sizes read_all(Tensor tensor, int threads) const;
  // What a stage's intake would make of its input.
  budget::Sizes read_all(const TileLayout& layout, const IntakeOperands& intake, int threads) const;

 private:
  void read_box(const float* data, const Strides& strides, const Box& box,
                budget::Sizes& sizes) const;
  Box whole() const;

  const Kernels* kernels_;
  Shape shape_;
  int axis_;
  std::vector<Strides> samples_;  // The indices of each.
};

// Estimates the share of a tensor's elements that are positive, from some channels at a few places.
class OpenMeter {
 public:
  OpenMeter(const Shape& shape, int channel_axis);

  float read(Tensor tensor) const;
  // What a stage's intake would make of its input.
  float read(const TileLayout& layout, const IntakeOperands& intake) const;

 private:
  static constexpr Index kMostChannels = 64;

  template <class Values>
  float share(Values values_from) const;

  std::array<Strides, 8> starts_{};
  Index count_;
  int axis_;
};

void merge(budget::Sizes& sizes, const budget::Sizes& more);

// The indices of element `i` of a fixed sequence that spreads evenly over a shape.
Strides scattered_index(const Shape& shape, Index i);

// How much a contraction's weights magnify errors in its input.
// With a `share` below 1, it estimates them from about that share of each row, taken so that every
// column is met too.
budget::WeightSquares weight_squares(const ir::Graph& graph, const Node& contraction,
                                     Tensor weights, double share);

}  // namespace tailfuse::cpu
