// How long a tiling takes. The constants are estimates for an H100.
#pragma once

#include "cuda/schedule/tiling.h"

namespace tailfuse::cuda {

// What one tile asks of a multiprocessor.
struct Load {
  double products = 0;
  double loaded_bytes = 0;  // From the L2 cache, through the loader's registers.
  double copied_bytes = 0;  // From there, past them.
  double packets = 0;  // That the loader converts. They count twice if it must find their places.
};

// Sets the tiling's blocks, the work of its phases and its cycles. `loads` has an entry for each
// phase.
void share_out(Tiling& tiling, const std::vector<Load>& loads, const Target& target);

}  // namespace tailfuse::cuda
