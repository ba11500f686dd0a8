// Compiled once for each instruction set.
#include "cpu/contraction/direct/multiply_halves.h"
#include "cpu/contraction/direct/multiply_planes.h"
#include "cpu/contraction/direct/multiply_sliding.h"
#include "cpu/contraction/direct/multiply_unpacked.h"

TAILFUSE_TABLE(direct::OwnKernels, slide_channels, slide_positions, multiply_planes<>,
               multiply_halves<>, kUnpacked<float>, kUnpacked<Bfloat16>, kUnpacked<Float16>)
