// Checks on the options that a caller passes.
#pragma once

#include "api/cuda_tooling.h"
#include "cuda/settings.h"

namespace tailfuse {

// Both throw on a bad value.
void check_options(const Options& options);
cuda::Settings cuda_settings(const Options& options, const tooling::CudaTuning& tuning);

}  // namespace tailfuse
