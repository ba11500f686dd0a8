// Checks on the options that a caller passes.
#pragma once

#include "api/cuda_tooling.h"
#include "cuda/policy.h"

namespace tailfuse {

// Both throw on a bad value.
void check_options(const Options& options);
cuda::Policy cuda_policy(const Options& options, const tooling::CudaTuning& tuning);

}  // namespace tailfuse
