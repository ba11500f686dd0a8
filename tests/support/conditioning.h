// Tells the graphs and inputs on which no float32 program could be held to the reference.
#pragma once

#include "support/harness.h"

namespace tailfuse::testing {

// Whether exact ops with float32 results already take half of the tolerance, a relative `noise` on
// the inputs takes this share, or a rounded value lies within the tolerance of a step, such as that
// of a floor or a comparison.
bool is_ill_conditioned(const ir::Graph& graph, Arrays inputs, const Expected& expected,
                        Random& random, double noise = 3e-7, double share = 0.1);

// Whether some value may be exactly 0 in float32 but is not in float64: it underflows, or is what
// rounding leaves of a constant less its mean. Or the reverse, for the logsumexp of a log-softmax.
// Times Inf, the one is NaN and the other is not.
bool has_near_zero(const ir::Graph& graph, const Arrays& inputs);

}  // namespace tailfuse::testing
