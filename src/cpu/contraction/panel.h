// Between a matrix with any strides and a panel: [slab of 16 columns][row][16].
#pragma once

#include "cpu/tile/nest.h"

namespace tailfuse::cpu {

struct Matrix {
  Address data;
  Index rows;
  Index per_row;
  Index columns;
  Index per_column;
};

// The spare lanes of the last slab become 0.
inline void pack_panel(const Kernels& kernels, const Matrix& from, float* panel, Index per_slab) {
  const Index slabs = from.columns / kCell;
  const Index rest = from.columns % kCell;
  if (rest > 0) std::fill_n(panel + slabs * per_slab, from.rows * kCell, 0.0f);
  if (from.per_column == 1) {
    Nest rows;
    rows.push({from.rows, {kCell, from.per_row}});
    return rows.move_rows(kernels, panel, from.data, {.lanes = from.columns, .per_slab = per_slab});
  }
  for (Index slab = 0; slab < slabs + (rest > 0 ? 1 : 0); ++slab) {
    Nest nest;
    nest.push({from.rows, {kCell, from.per_row}});
    nest.push({slab < slabs ? kCell : rest, {1, from.per_column}});
    nest.copy(kernels, panel + slab * per_slab, from.data + slab * kCell * from.per_column);
  }
}

inline void unpack_panel(const Kernels& kernels, const Matrix& to, const float* panel,
                         Index per_slab) {
  for (Index first = 0; first < to.columns; first += kCell, panel += per_slab) {
    Nest nest;
    nest.push({to.rows, {to.per_row, kCell}});
    nest.push({std::min<Index>(kCell, to.columns - first), {to.per_column, 1}});
    nest.copy(kernels, to.data + first * to.per_column, panel);
  }
}

}  // namespace tailfuse::cpu
