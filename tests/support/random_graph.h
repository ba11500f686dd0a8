#pragma once

#include "support/harness.h"

namespace tailfuse::testing {

// One linear layer, convolution or transposed convolution, with any geometry.
ir::Graph random_contraction(Random& random);

// A contraction, then mostly ops that rewrites move into it or past one another.
ir::Graph random_linear_tail(Random& random);

// A DAG of every kind of op, most often starting from a contraction.
ir::Graph random_graph(Random& random);

}  // namespace tailfuse::testing
