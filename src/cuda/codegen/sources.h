// Writes the module of each kind of stage: on the tensor cores, holding whole rows, or generic.
#pragma once

#include "cuda/codegen/module.h"
#include "cuda/schedule/schedule.h"
#include "rewrite/rewrite.h"

namespace tailfuse::cuda {

Module tile_module(const plan::Plan& plan, const Tiling& tiling, const Policy& policy);
Module row_module(const plan::Plan& plan, const RowStage& rows, const Policy& policy);
Module generic_module(const plan::Plan& plan, const Stage& stage, const Policy& policy);

inline constexpr Index kProbeOffset = 2 * sizeof(int);
inline constexpr Index kGateBytes = kProbeOffset + sizeof(float);

// Its launches test the guards, and any probe. Its first slot after the reserved ones holds the two
// gates and the probe.
Module guard_module(const plan::Plan& plan, const rewrite::Result& rewritten, const Policy& policy);

struct KernelText {
  Launch launch;
  std::string body;
};

// The one or two kernels of reduction `id`, over a tensor of shape `input`. `term` is an
// expression of a point `at` in that, and `finish` statements on a point `at` of the node and its
// `result`.
std::vector<KernelText> write_reduction(ModuleWriter& writer, Id id, const Shape& input,
                                        const std::string& term, const std::string& finish);

// The centre of reduction `id`, for a point `at` of its input.
std::string load_centre(ModuleWriter& writer, Id id);

}  // namespace tailfuse::cuda
