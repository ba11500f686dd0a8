// Writes the module of a tensor-core stage.
#pragma once

#include "cuda/codegen/module.h"
#include "cuda/schedule/tiling.h"

namespace tailfuse::cuda {

Module tile_module(const plan::Plan& plan, const Tiling& tiling, const Settings& settings);

}  // namespace tailfuse::cuda
