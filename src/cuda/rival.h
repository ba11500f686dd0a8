// Whether to leave a convolution to cuDNN. Both sides are estimates: neither has been timed.
#pragma once

#include "cuda/settings.h"
#include "ir/graph.h"

namespace tailfuse::cuda {

// The graph is one convolution of its sources, which is taken to have a cheap tail.
bool cudnn_should_win(const ir::Graph& graph, const Target& target, const Settings& settings);

}  // namespace tailfuse::cuda
