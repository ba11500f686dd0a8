// What the ways to make attention's products share.
#pragma once

#include "cpu/contraction/panel.h"
#include "cpu/routine/attention/products.h"

namespace tailfuse::cpu::attention {

// The last two axes of an operand.
struct Operand {
  Operand(const Job& job, int i)
      : rows(job.operand(i).shape.end()[-2]),
        columns(job.operand(i).shape.back()),
        per_row(job.strides(i).end()[-2]),
        per_column(job.strides(i).back()) {}

  Index rows;
  Index columns;
  Index per_row;
  Index per_column;
};

class Common : public Products {
 protected:
  explicit Common(const Job& job)
      : job_(job),
        q_(job, 0),
        k_(job, 1),
        v_(job, 2),
        scale_(static_cast<float>(job.node.attributes.scale[0])) {}

  Address matrix(int operand, const Queries& queries) const {
    return job_.address(operand) + start_in(job_, operand, queries);
  }

  void copy(float* to, Index per_row, Index per_column, Address from, const Operand& x,
            Index count) const {
    Nest nest;
    nest.push({count, {per_row, x.per_row}});
    nest.push({x.columns, {per_column, x.per_column}});
    nest.copy(job_.kernels, to, from);
  }

  // Each cell of a slab times that slab's cell of factors.
  void multiply_cells(float* cells, Index slabs, Index count, Index per_slab, const float* factors,
                      Index factors_per_slab) const {
    job_.kernels.map[static_cast<int>(Op::mul)](
        {.out = cells,
         .in = {cells, factors},
         .outer = {slabs, {per_slab, per_slab, factors_per_slab}},
         .inner = {count, {kCell, kCell}}});
  }

  // Sums with the queries in their lanes, as [slab][feature][16]. After the first keys, most blocks
  // hold no new largest score.
  void rescale(float* sums, Index slabs, Index per_slab, const Running* running) const {
    for (Index slab = 0; slab < slabs; ++slab) {
      const auto& factors = running[slab].rescale;
      if (std::ranges::count(factors, 1.0f) < kCell)
        multiply_cells(sums + slab * per_slab, 1, v_.columns, 0, factors, 0);
    }
  }

  void store(float* sums, Index rows, Index per_slab, const float* factors, float* out) const {
    multiply_cells(sums, ceil_div(rows, kCell), v_.columns, per_slab, factors, kCell);
    const Shape& strides = job_.result_strides();
    unpack_panel(job_.kernels, {out, v_.columns, strides.back(), rows, strides.end()[-2]}, sums,
                 per_slab);
  }

  const Job& job_;
  Operand q_;
  Operand k_;
  Operand v_;
  float scale_;
};

}  // namespace tailfuse::cpu::attention
