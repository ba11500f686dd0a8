// Each has a file of its own.
#pragma once

#include "cpu/contraction/bfloat16/kernels.h"
#include "cpu/schedule/schedule.h"

namespace tailfuse::cpu::bfloat16 {

// Of a dot product, over those of a multiply-add.
inline double dot_cycles(const Machine& machine) {
  return machine.adds_apart ? 1 : machine.costs->couples.dot_on_intel;
}

// For any layer. It is the direct method, on couples.
std::shared_ptr<const Method> packed_method(const Bfloat16Unit& unit, const Contraction& layer);
// For a linear layer whose weights have contiguous rows. It never packs them.
std::shared_ptr<const Method> in_place_method(const Bfloat16Unit& unit);

}  // namespace tailfuse::cpu::bfloat16
