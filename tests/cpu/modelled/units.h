// The micro-kernels for bfloat16, on software models of their instructions. Any CPU runs them.
#pragma once

#include "cpu/kernels/bfloat16_unit.h"

namespace tailfuse::cpu::modelled {

extern const Bfloat16Unit kDots;
extern const Bfloat16Unit kTiles;

}  // namespace tailfuse::cpu::modelled
