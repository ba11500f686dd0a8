// Lets a convolution write its result over the part of its input that it has finished with. Its
// tasks then run in bands, one after another, and the result lies shifted against the input by
// enough that no band writes what it or a later one reads.
#pragma once

#include "cpu/schedule/schedule.h"

namespace tailfuse::cpu {

// Sets the workspaces' offsets and their total, and the stages' bands. The tiles must be final.
void lay_out_with_bands(Schedule& plan, int threads, Use use);

}  // namespace tailfuse::cpu
