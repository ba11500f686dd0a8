#pragma once

#include "support/conditioning.h"

namespace tailfuse::testing {

// One linear layer, convolution or transposed convolution, with any geometry.
ir::Graph random_contraction(Random& random);

// A contraction, then mostly ops that rewrites move into it or past one another.
ir::Graph random_linear_tail(Random& random);

// A DAG of every kind of op in format 1, most often starting from a contraction.
ir::Graph random_graph(Random& random);

// Those ops among the ones of format 3, on all types, and at times on empty tensors. With the
// inputs of random_inputs, no index is out of range and no integer is divided by 0.
ir::Graph random_typed_graph(Random& random);

// Attention, as the op or spelled out, with a few of those ops around it.
ir::Graph random_attention(Random& random);

// The same ops on the same values, which lie in memory in 16 bits.
ir::Graph with_narrow_ends(const ir::Graph& graph, Dtype dtype, Random& random);

}  // namespace tailfuse::testing
