// Each has a file of its own.
#pragma once

#include "cpu/contraction/bfloat16/kernels.h"
#include "cpu/schedule/schedule.h"

namespace tailfuse::cpu::bfloat16 {

// For any layer. It is the direct method, on couples.
std::shared_ptr<const Method> packed_method(const Bfloat16Unit& unit, const Contraction& layer);
// For a linear layer whose weights have contiguous rows. It never packs them.
std::shared_ptr<const Method> in_place_method(const Bfloat16Unit& unit);

}  // namespace tailfuse::cpu::bfloat16
