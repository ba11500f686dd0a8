// The text of what generic kernels do with kernels/typed.h.
#pragma once

#include "cuda/codegen/sources.h"

namespace tailfuse::cuda {

// These two are expressions of a point `at`. `operands` are those of a map or a cast, as values.
std::string typed_elementwise(ModuleWriter& writer, Id id, std::vector<std::string> operands);
std::string routine_element(ModuleWriter& writer, Id id);

// Whether it is a scan, or a reduction that kernels/reduction.h lacks.
bool goes_along_axis(const Node& node);
// `finish` is statements on a point `at` of the node and its `result`.
KernelText write_along_axis(ModuleWriter& writer, Id id, const std::string& finish);

// It writes into the node's result, which holds a copy of its first operand.
KernelText write_put(ModuleWriter& writer, Id id);

}  // namespace tailfuse::cuda
