// Checks on the tensors and the options that a caller passes.
#pragma once

#include "api/cuda_tooling.h"
#include "cuda/policy.h"
#include "ir/binder.h"

namespace tailfuse {

void require_count(const char* role, std::size_t wanted, std::size_t given);
// In all three, the graph gives the names, and the ends give the shapes.
void check_input_shapes(const ir::Graph& graph, const ir::Ends& ends,
                        const std::vector<Shape>& shapes);

// Returns the inputs with explicit strides, or throws if they do not fit the graph. Those
// that `anywhere` marks need not be aligned.
std::vector<TypedInput> checked_inputs(const ir::Graph& graph, const ir::Ends& ends,
                                       std::vector<TypedInput> inputs,
                                       const std::vector<bool>& anywhere = {});

// The same for outputs, which must also overlap neither an input, each other nor themselves.
std::vector<TypedOutput> checked_outputs(const ir::Graph& graph, const ir::Ends& ends,
                                         std::vector<TypedOutput> outputs,
                                         const std::vector<TypedInput>& inputs);

// Both throw on a bad value.
void check_options(const Options& options);
cuda::Policy cuda_policy(const Options& options, const tooling::CudaTuning& tuning);

}  // namespace tailfuse
