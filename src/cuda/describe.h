#pragma once

#include "cuda/blueprint.h"

namespace tailfuse::cuda {

// Rewrites, stages, tiles, launches and the roofline, as text for people. It compiles the kernels
// to learn their registers, and says why if it cannot.
std::string describe(const std::vector<rewrite::Result>& rewritten, const Blueprint& blueprint,
                     const Target& target);

}  // namespace tailfuse::cuda
