#include "cpu/cost/memory.h"

namespace tailfuse::cpu {

double cycles_per_cell(double footprint, const Machine& machine) {
  const double l2 = real(machine.l2_bytes);
  const auto& k = machine.costs->memory;
  return k.vector * machine.vectors_per_cell() +
         k.past_l1 * spilled(footprint, real(machine.l1_bytes)) +
         k.past_half_l2 * spilled(footprint, l2 / 2) +
         k.past_l2 * spilled(footprint, k.l2_reach * l2) +
         k.line * spilled(footprint, kSharedCacheBytes);
}

double tail_cycles_per_cell(double footprint, const Machine& machine) {
  const auto& k = machine.costs->memory;
  const double hidden = machine.has_wide_units ? k.past_l1 - k.wide_past_l1 : 0;
  return cycles_per_cell(footprint, machine) - hidden * spilled(footprint, real(machine.l1_bytes));
}

double transfer_cycles(const Extents& extents, std::span<const Index> strides, double tensor_floats,
                       const Machine& machine) {
  const auto& k = machine.costs->memory;
  const double distant = spilled(tensor_floats * sizeof(float), k.shared_reach * kSharedCacheBytes);
  double floats = 1;
  Index run = 1;
  for (int axis = 0; axis < length(strides); ++axis) floats *= real(extents[axis]);
  for (bool grew = true; grew;) {
    grew = false;
    for (int axis = 0; axis < length(strides); ++axis) {
      const bool follows =
          strides[axis] == run || (run > 1 && strides[axis] == round_up(run, kCell));
      if (!follows || extents[axis] <= 1) continue;
      run = strides[axis] * extents[axis];
      grew = true;
    }
  }
  return floats / kCell * (k.moved + k.moved_distant * distant) +
         floats / real(run) * k.run * (k.any_run + distant);
}

}  // namespace tailfuse::cpu
