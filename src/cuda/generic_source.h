// Writes the modules that use kernels/generic.h and kernels/reduction.h.
#pragma once

#include "cuda/module.h"
#include "cuda/settings.h"
#include "rewrite/rewrite.h"

namespace tailfuse::cuda {

Module generic_module(const plan::Plan& plan, const plan::Stage& stage, const Settings& settings);

// Tests the guards of a rewrite. Its first slot after the reserved ones is the two gates.
Module guard_module(const plan::Plan& plan, const std::vector<rewrite::Guard>& guards);

// Adds the launches of reduction `id`, folding a tensor of shape `input`. `term` is an expression
// of a point `at` in that, and `finish` statements on a point `at` of the node and its `result`.
void add_reduction(ModuleWriter& writer, ir::Id id, const Shape& input, const std::string& term,
                   const std::string& finish);

// The centre of reduction `id`, for a point `at` of its input.
std::string load_centre(ModuleWriter& writer, ir::Id id);

}  // namespace tailfuse::cuda
