#include <cmath>
#include <limits>

#include "plan/contraction_cost.h"

namespace tailfuse::plan {

Index sweep_depth(const Contraction& contraction, Index rows, const Machine& machine) {
  const Index row_blocks = ceil_div(rows, kLanes << contraction.strassen_levels);
  const Index fits = machine.l2_bytes / 2 / (row_blocks * kLanes * Index{sizeof(float)});
  return std::max<Index>(fits / kPassDepth, 1) * kPassDepth;
}

double block_cycles(const Contraction& contraction, Index rows, Index columns,
                    const Machine& machine) {
  constexpr double kBlockBytes = 56 << 20;
  constexpr double kBlockBytesEach = 20 << 20;
  const int levels = contraction.strassen_levels;
  const Index parts = Index{1} << levels;
  const double row_blocks = real(ceil_div(rows, parts * kLanes));
  const double part_columns = real(round_up(ceil_div(columns, parts), kLanes));
  const double depth = real(round_up(ceil_div(contraction.depth, parts), kLanes));
  const double y_lines = row_blocks * part_columns;
  if (y_lines * kCellBytes * real(parts * parts + 1) >
      std::min(kBlockBytesEach, kBlockBytes / machine.threads))
    return std::numeric_limits<double>::infinity();

  const double vectors = real(kLanes) / machine.vector_width;
  const double terms = std::pow(12.0 / 7, levels);  // The parts in a sum, on average.
  const double x_lines = row_blocks * depth;
  const double w_lines = part_columns * depth / kLanes;
  const double calls = std::ceil(row_blocks / machine.panel_blocks) * std::ceil(depth / kPassDepth);
  // A panel of one vector has too few sums to hide their latency.
  const double row_vectors =
      rows < kLanes ? real(ceil_div(rows, machine.vector_width)) : row_blocks * vectors;
  const double narrow = std::fmod(row_vectors, machine.panel_blocks * vectors) == 1 ? 0.5 : 0;
  const double l2 = real(machine.l2_bytes);
  const double x_spill = spilled(row_blocks * kPassDepth * kCellBytes, 0.69 * l2);
  const double per_term =
      rows <= kMostDotRows ? real(rows + 1) * vectors / kLanes : (row_vectors + narrow) / 2;
  const double products =
      (part_columns + 3) * (depth * per_term * (1.15 + 0.3 * x_spill) + calls * 12);
  // Memory works while the products are made, as far as they last.
  const double distant =
      spilled(real(columns * contraction.depth) * sizeof(float), kSharedCacheBytes);
  const double memory = w_lines * terms * (3.7 + 10 * distant);
  const double y_spill = spilled(y_lines * kCellBytes * real(parts * parts), l2);
  const double split = contraction.depth % kLanes == 0 ? 1 : 3;  // Loads that cross cache lines.
  const double sums = (levels > 0 ? w_lines * (2 + terms * (1.5 + vectors) * split) : w_lines) +
                      x_lines * (rows <= kMostDotRows ? 2 : terms * 8 + 10 + 4 * vectors) +
                      y_lines * (terms * (5 + 4 * y_spill) + 16 + 8 * vectors);
  const double guard = levels > 0 ? real(rows * contraction.depth) / kLanes * 10 + 23000 : 2000;
  return std::pow(7, levels) * (std::hypot(products, memory) + sums) + guard;
}

}  // namespace tailfuse::plan
