#include "cpu/accuracy/meter.h"

namespace tailfuse::cpu {
namespace {

constexpr Index kLeastOfARow = 64;  // Trained weights have heavy tails.

// Of the elements of a kernel.
std::vector<Index> tap_offsets(const Shape& shape, const Shape& strides) {
  std::vector<Index> offsets = {0};
  for (int axis = 2; axis < length(shape); ++axis) {
    const Index before = length(offsets);
    for (Index i = before; i < before * shape[axis]; ++i)
      offsets.push_back(offsets[i - before] + strides[axis]);
  }
  return offsets;
}

// Adds `scale` times each column's squares to `sums`, and returns the squares of them all.
template <class T>
double add_columns(const T* data, Index count, Index step, const std::vector<Index>& taps,
                   double scale, double* sums) {
  const auto squared = [](T weight) { return std::pow(double{static_cast<float>(weight)}, 2); };
  double total = 0;
  if (taps.size() == 1 && step == 1) {
#pragma omp simd reduction(+ : total)
    for (Index column = 0; column < count; ++column) {
      const double square = squared(data[column]);
      sums[column] += scale * square;
      total += square;
    }
    return total;
  }
  for (Index column = 0; column < count; ++column, data += step) {
    double squares = 0;
    for (const Index tap : taps) squares += squared(data[tap]);
    sums[column] += scale * squares;
    total += squares;
  }
  return total;
}

}  // namespace

// A row is an index along the weights' first axis, and a column one along the second, in a group.
budget::WeightSquares weight_squares(const ir::Graph& graph, const Node& contraction,
                                     Tensor weights, double share) {
  const Shape& shape = graph[contraction.operands[1]].shape;
  const Shape& strides = *weights.strides;
  const std::vector<Index> taps = tap_offsets(shape, strides);
  const Index groups = contraction.attributes.groups;
  const Index rows = shape[0] / groups;
  const Index columns = shape[1];
  std::vector<double> by_row(shape[0]);
  std::vector<double> by_column(groups * columns);

  const Index wanted = std::max({static_cast<Index>(share * static_cast<double>(columns)),
                                 ceil_div(columns, rows), ceil_div(kLeastOfARow, length(taps))});
  const Index runs = std::max<Index>(columns / wanted, 1);  // Row r reads run r % runs.
  for (Index run = 0; run < runs; ++run) {
    const Range own = {columns * run / runs, columns * (run + 1) / runs};
    const double per_row =
        static_cast<double>(rows) / static_cast<double>(ceil_div(rows - run, runs));
    const double per_column = static_cast<double>(columns) / static_cast<double>(own.size());
    const Index fetched = std::min(own.size() * strides[1], 2 * kLeastOfARow);
    for (Index group = 0; group < groups; ++group) {
      for (Index row = group * rows + run; row < (group + 1) * rows; row += runs) {
        const Address data = weights.data + row * strides[0] + own.begin * strides[1];
        for (Index i = 0; row + 2 * runs < shape[0] && i < fetched; i += kCell)
          __builtin_prefetch((data + 2 * runs * strides[0] + i).at);
        by_row[row] = per_column * data.with_type([&](const auto* typed) {
          return add_columns(typed, own.size(), strides[1], taps, per_row,
                             &by_column[group * columns + own.begin]);
        });
      }
    }
  }
  if (contraction.op == Op::conv_transpose) std::swap(by_row, by_column);
  return {.outputs = std::move(by_row), .inputs = std::move(by_column)};
}

}  // namespace tailfuse::cpu
