#include "plan/memory_cost.h"

namespace tailfuse::plan {

double cycles_per_cell(double footprint, const Machine& machine) {
  const double l2 = real(machine.l2_bytes);
  return 0.5 * real(kLanes) / machine.vector_width +
         3.1 * spilled(footprint, real(machine.l1_bytes)) + 1.5 * spilled(footprint, l2 / 2) +
         2 * spilled(footprint, 1.5 * l2) +
         kCyclesPerMemoryLine * spilled(footprint, kSharedCacheBytes);
}

double transfer_cycles(const Extents& extents, const Shape& strides, double tensor_floats) {
  const double distant = spilled(tensor_floats * sizeof(float), 0.85 * kSharedCacheBytes);
  constexpr double kCyclesPerRun = 38;  // Until the prefetcher catches on.
  double floats = 1;
  Index run = 1;
  for (int axis = 0; axis < length(strides); ++axis) floats *= real(extents[axis]);
  for (bool grew = true; grew;) {
    grew = false;
    for (int axis = 0; axis < length(strides); ++axis) {
      if (strides[axis] != run || extents[axis] <= 1) continue;
      run *= extents[axis];
      grew = true;
    }
  }
  return floats / kLanes * (11 + 2.4 * distant) +
         floats / real(run) * kCyclesPerRun * (0.55 + distant);
}

double sweep_cycles(double floats, const Machine& machine) {
  return floats / kLanes * kCyclesPerMemoryLine / machine.threads;
}

}  // namespace tailfuse::plan
