// Lets a direct convolution write its tiles straight to the buffer of the stage's result.
//
// The lines are then fetched while the products run, where a store afterwards would wait for them.
#pragma once

#include "cpu/schedule/schedule.h"

namespace tailfuse::cpu {

// Does nothing unless the tail is all maps, and the result has whole cells side by side.
void write_through(const Schedule& plan, Stage& stage);

}  // namespace tailfuse::cpu
