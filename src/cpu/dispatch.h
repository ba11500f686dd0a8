// Which kernels this CPU runs.
#pragma once

#include <string_view>
#include <vector>

#include "cpu/kernels/kernels.h"
#include "plan/plan.h"

namespace tailfuse::cpu {

// From the baseline up.
std::vector<const Kernels*> supported_kernels();

// The best that are not above `cap`; an empty cap is none.
const Kernels& best_kernels(std::string_view cap);
// The same, with the cap in TAILFUSE_ISA.
const Kernels& best_kernels();

plan::Machine machine_for(const Kernels& kernels, int threads);

// The best rate, in FLOP/s, that `threads` threads of multiply-adds reach over short bursts.
double measure_peak(const Kernels& kernels, int threads);

}  // namespace tailfuse::cpu
