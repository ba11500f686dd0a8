// The rounding errors of the algorithms, and the way from a fast one to those that err less.
#pragma once

#include "plan/plan.h"

namespace tailfuse::plan {

// One deviation of the error of a serial sum of so many products, over the root of the sum of their
// squares.
double sum_error(Index terms);
// The same for the stage's contraction with this algorithm, at its worst output.
double relative_error(const Stage& stage, const Contraction& algorithm);
// Up to this, an algorithm errs no more than the direct method does in other engines.
double gentle_error(const Stage& stage);

// Those of the algorithms that may replace the stage's own, and 0 for the direct method, ascending.
std::vector<double> lesser_errors(const Plan& plan, const Stage& stage);

// The stage with the fastest algorithm within that relative error. It can run in the old one's
// place.
Stage step_down(const Plan& plan, const Stage& stage, double most_error);

// Each call follows the errors of fast algorithms through all that comes after them. This returns
// to the direct method those first layers that save less than that costs. So too those that save
// a few percent before a norm, whose gain may turn out to need a second attempt.
void drop_unprofitable_algorithms(Plan& plan);

}  // namespace tailfuse::plan
