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
  const double row_blocks = real(ceil_div(rows, parts * kLanes));
  const double part_columns = real(round_up(ceil_div(columns, parts), kLanes));
  const double depth = real(round_up(ceil_div(contraction.depth, parts), kLanes));
  const double y_lines = row_blocks * part_columns;
  if (y_lines * kCellBytes * real(parts * parts) >
      std::min(kBlockBytesEach, kBlockBytes / machine.threads))
    return std::numeric_limits<double>::infinity();

  const double vectors = real(kLanes) / machine.vector_width;
  const double passes = std::ceil(depth / kPassDepth);
  const double terms = std::pow(12.0 / 7, levels);  // The parts in a sum, on average.
  const double x_lines = row_blocks * depth;
  const double w_lines = part_columns * depth / kLanes;
  const double narrow = std::fmod(row_blocks, real(contraction.blocks_at_once));
  const double products = (row_blocks + 0.71 * narrow) * part_columns * depth * vectors / 2;
  const double sums =
      ((w_lines + x_lines + 2 * y_lines) * terms * 0.64 + (x_lines + y_lines) * 4) * vectors +
      passes * ((part_columns + row_blocks * kLanes) * (160 + 12 * terms) + y_lines * 6.6);
  // Memory works while the products are made, as far as they last. The processors with
  // narrower vectors were measured to get less of it in a cycle, too.
  const double distant =
      spilled(real(columns * contraction.depth) * sizeof(float), kSharedCacheBytes);
  const double memory = (w_lines + x_lines + y_lines) * terms * (3.7 + 5 * vectors * distant);
  const double x_spill = spilled(2 * x_lines / passes * kCellBytes, 0.69 * real(machine.l2_bytes));
  return std::pow(7, levels) * (std::hypot(products * (1.24 + 0.096 * x_spill), memory) + sums) +
         real(rows * contraction.depth) / kLanes * 10 + 23000;
}

}  // namespace tailfuse::plan
