// The way from a fast method to those that err less.
#pragma once

#include "cpu/schedule/schedule.h"

namespace tailfuse::cpu {

// Up to this, a method errs no more than the direct method does in other engines.
double gentle_error(const Stage& stage);

// Those of the methods that may replace the stage's own, and 0 for the direct method, ascending.
std::vector<double> lesser_errors(const Schedule& plan, const Stage& stage);

// The stage with the fastest method within that error. It can run in the old one's
// place.
Stage step_down(const Schedule& plan, const Stage& stage, double most_error);

// Each call follows the errors of fast methods through all that comes after them. This returns
// to the direct method those first layers that save less than that costs. So too those that save
// a few percent before a norm, whose gain may turn out to need a second attempt.
void drop_unprofitable_methods(Schedule& plan);

}  // namespace tailfuse::cpu
