// What the fast methods need to know when they pair their own products.
#pragma once

#include <utility>

#include "cpu/contraction/paired/kernels.h"
#include "cpu/schedule/schedule.h"

namespace tailfuse::cpu::paired {

// The error of a paired sum over that of a plain one. Dense operands show 1.1 to 1.4.
inline constexpr double kErrorGrowth = 2;

// Cycles for what would be one multiply-add of vectors. Pairs take 5 instructions for 4 of those.
inline double per_product(const Machine& machine) {
  const auto& k = machine.costs->pairs;
  if (!machine.adds_apart) return 1.25 * machine.costs->direct.slowdown / 2;
  return (machine.vector_width == kCell ? k.wide_product : k.product) / 2;
}

inline Index slabs_at_once(int vector_width) { return vector_width == kCell ? 2 : 1; }

// For one call of the micro-kernel.
inline double cell_cycles(const Machine& machine, double rows, Index terms) {
  const auto& k = machine.costs->inner_pairs;
  const double chunks = std::ceil(rows / chunk_rows(machine.accumulators));
  const double vectors = real(slabs_at_once(machine.vector_width)) * machine.vectors_per_cell();
  return k.call + chunks * k.chunk +
         vectors * (rows * k.finish + std::max(rows, machine.costs->pairs.least_rows * chunks) *
                                          real(terms) * k.slowdown * per_product(machine));
}

inline double equalising_cycles(const Machine& machine, double rows, Index terms) {
  const auto& k = machine.costs->inner_pairs;
  return std::ceil(rows / machine.vector_width) * k.rows +
         rows * real(terms) / machine.vector_width * k.scale;
}

// Gathers what the micro-kernel should prefetch.
class FetchList {
 public:
  explicit FetchList(int vector_width)
      : each_(floats_per_fetch(vector_width)), per_cell_(fetches_per_cell(vector_width)) {}

  void clear() { count_ = 0; }
  // So many floats of each row. `offset` is from the micro-kernel's `ahead`.
  void add(Index offset, Index floats, Index rows = 1, Index pitch = 0) {
    const Index each = each_;
    const Index per_row = ceil_div(floats, each);
    const Index first = std::exchange(count_, count_ + rows * per_row);
    if (count_ > length(offsets_)) offsets_.resize(count_);
    Index* next = offsets_.data() + first;
    for (Index row = 0; row < rows; ++row) {
      for (Index i = 0; i < per_row; ++i) *next++ = offset + row * pitch + i * each;
    }
  }

  Index least_chunks(Index terms) const { return ceil_div(count_, terms / kCell * per_cell_); }
  // For so many chunks of rows. What was added last is dropped if they have no time for it.
  FetchOffsets over(Index chunks, Index terms) const {
    return {offsets_.data(), offsets_.data() + count_, count_ > chunks * terms / kCell};
  }

 private:
  Index each_;
  Index per_cell_;
  std::vector<Index> offsets_;
  Index count_ = 0;  // Of those in use.
};

// Whether to offer a method with plain products (false), with paired ones, or both.
inline std::vector<bool> variants(const Schedule& plan, bool applies) {
  const Use use = applies ? plan.policy.use("paired_products") : Use::never;
  if (use == Use::wherever_possible) return {true};
  // With narrow vectors, the micro-kernel has no slots to spare for operands that come from L2.
  if (use == Use::never || !plan.machine.adds_apart || plan.machine.vector_width < kCell)
    return {false};
  return {false, true};
}

}  // namespace tailfuse::cpu::paired
