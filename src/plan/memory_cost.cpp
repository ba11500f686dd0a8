#include "plan/memory_cost.h"

namespace tailfuse::plan {

double cycles_per_cell(double footprint, const Machine& machine) {
  const double l2 = real(machine.l2_bytes);
  return real(kLanes) / machine.vector_width + 1 * spilled(footprint, real(machine.l1_bytes)) +
         4 * spilled(footprint, 0.5 * l2) + 16 * spilled(footprint, 2 * l2);
}

double transfer_cycles(const Extents& extents, const Shape& strides) {
  constexpr double kCyclesPerRun = 200;  // Until the prefetcher catches on.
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
  return floats / kLanes * kCyclesPerMemoryLine + floats / real(run) * kCyclesPerRun;
}

double sweep_cycles(double floats, const Machine& machine) {
  return floats / kLanes * kCyclesPerMemoryLine / machine.threads;
}

}  // namespace tailfuse::plan
