// The direct methods that have files of their own.
#pragma once

#include "cpu/contraction/direct/kernels.h"
#include "cpu/schedule/schedule.h"

namespace tailfuse::cpu::direct {

// Null where it does not apply.
std::shared_ptr<const Method> sliding_method(const Schedule& plan, const Stage& stage);
std::shared_ptr<const Method> unpacked_method(const Schedule& plan, const Stage& stage);
// For a matmul. The unit may be null.
std::shared_ptr<const Method> batched_method(const Bfloat16Unit* unit);
// For any stage whose lanes hold positions.
std::shared_ptr<const Method> planar_method(const Contraction& layer);

// The last axis along which the sliding micro-kernel can go, or -1.
int slide_axis(const Stage& stage);
// For one line.
double slide_cycles(const Sliding& along, Index outputs, Index runs, double vectors,
                    const Machine& machine);

}  // namespace tailfuse::cpu::direct
