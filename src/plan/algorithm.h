// The choice between multiplying directly, Winograd's algorithm and Strassen's.
#pragma once

#include "plan/plan.h"

namespace tailfuse::plan {

// Every way to run the stage's contraction that the policy does not rule out, but for the direct
// one.
std::vector<Contraction> fast_algorithms(const Plan& plan, const Stage& stage,
                                         const Policy& policy);

// Gives the stage its cheapest algorithm, if it has a contraction, and a tile to go with that.
void choose_algorithm(const Plan& plan, const Machine& machine, const Policy& policy, Stage& stage);

}  // namespace tailfuse::plan
