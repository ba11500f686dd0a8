// How a plan's values lie in memory. A cast of a float32 source to 16 bits, such as autocast makes,
// lies nowhere: kernels read the source, and round.
#pragma once

#include "cuda/policy.h"
#include "plan/plan.h"

namespace tailfuse::cuda {

// An input that a contraction would round, and that nothing else reads, is rounded where it is
// made. That halves its bytes, and changes no result.
ir::Graph with_narrow_inputs(const ir::Graph& graph);

// Gives such casts the places of their sources, and returns them. No stage may compute them.
std::vector<Id> absorb_casts(plan::Plan& plan);

// The node whose memory this one shows, behind any views and any such cast.
Id stored_root(const plan::Plan& plan, Id id);
Dtype stored_type(const plan::Plan& plan, Id id);
// Of a floating value.
Format format_of(const plan::Plan& plan, Id id);

// Whether it starts at a multiple of 16 bytes.
bool is_aligned(const plan::Plan& plan, Id id, const Policy& policy);

}  // namespace tailfuse::cuda
