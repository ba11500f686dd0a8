// Compiled once for each instruction set.
#include "cpu/contraction/streamed/add_square.h"
#include "cpu/contraction/streamed/multiply_streamed.h"

TAILFUSE_TABLE(streamed::OwnKernels, multiply_streamed<>, dot_streamed, add_square)
