// How much a contraction's weights magnify errors in its input.
#pragma once

#include "budget/gains.h"
#include "cpu/tile/tile.h"

namespace tailfuse::cpu {

// With a `share` below 1, it estimates them from about that share of each row, taken so that every
// column is met too.
budget::WeightSquares weight_squares(const ir::Graph& graph, const Node& contraction,
                                     Tensor weights, double share);

}  // namespace tailfuse::cpu
