// Compiled once for each instruction set.
#include "cpu/contraction/paired/multiply_pairs.h"
#include "cpu/contraction/paired/scaling.h"

TAILFUSE_TABLE(paired::OwnKernels, pack_rows, finish_panel, multiply_pairs)
