// Writes the module of a stage that holds whole rows.
#pragma once

#include "cuda/codegen/module.h"
#include "cuda/schedule/rows.h"

namespace tailfuse::cuda {

Module row_module(const plan::Plan& plan, const RowStage& rows, const Settings& settings);

}  // namespace tailfuse::cuda
