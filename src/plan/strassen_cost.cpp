#include <cmath>
#include <limits>

#include "plan/contraction_cost.h"

namespace tailfuse::plan {

double strassen_cycles(const Contraction& contraction, Index rows, Index columns,
                       const Machine& machine) {
  constexpr double kBlockBytes = 48 << 20;
  constexpr double kBlockBytesEach = 20 << 20;
  constexpr Index kPassDepth = 256;
  const int levels = contraction.strassen_levels;
  const Index parts = Index{1} << levels;
  const double part_rows = real(ceil_div(rows, parts));
  const double blocks = real(ceil_div(columns, parts * kLanes));
  const double depth = real(round_up(ceil_div(contraction.depth, parts), kLanes));
  const double part_bytes = part_rows * blocks * kCellBytes;
  if (part_bytes * real(parts * parts) > std::min(kBlockBytesEach, kBlockBytes / machine.threads))
    return std::numeric_limits<double>::infinity();

  const double vectors = real(kLanes) / machine.vector_width;
  const double passes = std::ceil(depth / kPassDepth);
  const double terms = std::pow(12.0 / 7, levels);  // The parts in a sum, on average.
  const double products = std::max(part_rows, 4.0) * blocks * depth * vectors / 2;
  const double w_lines = blocks * depth;
  const double x_lines = part_rows * depth / kLanes;
  const double y_lines = part_rows * blocks;
  const double calls = passes * (blocks * kLanes + part_rows);
  const double sums = (w_lines + x_lines + 2 * y_lines) * terms * 1.19 * vectors +
                      w_lines * 6.8 * vectors + calls * (61 + 18 * terms) + passes * y_lines * 9.6;
  // Memory works while the products are made, as far as they last.
  const double distant =
      spilled(real(columns * contraction.depth) * sizeof(float), kSharedCacheBytes);
  const double memory = (w_lines + x_lines + y_lines) * terms * (3 + 7.5 * distant);
  const double x_spill = spilled(part_rows * std::min(depth, real(kPassDepth)) * 2 * sizeof(float),
                                 0.78 * real(machine.l2_bytes));
  return std::pow(7, levels) * (std::hypot(products * (1.25 + 0.089 * x_spill), memory) + sums) +
         real(rows * contraction.depth) / kLanes * 9 + 21000;
}

}  // namespace tailfuse::plan
