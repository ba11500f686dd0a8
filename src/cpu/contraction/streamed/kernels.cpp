// Compiled once for each instruction set.
#include "cpu/contraction/streamed/multiply_streamed.h"
#include "cpu/contraction/streamed/sums.h"

TAILFUSE_TABLE(streamed::OwnKernels, multiply_streamed<>, dot_streamed, combine<>, add_square)
