#pragma once

#include "api/cuda_tooling.h"
#include "cuda/settings.h"

namespace tailfuse {

// Throws on a bad value.
cuda::Settings cuda_settings(const Options& options, const tooling::CudaTuning& tuning);

}  // namespace tailfuse
