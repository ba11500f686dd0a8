// The table of this algorithm's micro-kernels.
#pragma once

#include "cpu/kernels/bfloat16_unit.h"

namespace tailfuse::cpu::bfloat16 {

// Both are null unless the instruction set can have them.
struct OwnKernels {
  const Bfloat16Unit* dots;
  const Bfloat16Unit* tiles;
};

}  // namespace tailfuse::cpu::bfloat16
