// Compiled once for each instruction set.
#include "cpu/contraction/winograd/multiply_cells.h"
#include "cpu/contraction/winograd/squares.h"

TAILFUSE_TABLE(winograd::OwnKernels, multiply_cells<>, most_cell_rows, transform_taps,
               transform_input, transform_rows, transform_output, scatter_output, scatter_squares)
