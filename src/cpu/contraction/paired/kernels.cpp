// Compiled once for each instruction set.
#include "cpu/contraction/paired/cell_pairs.h"
#include "cpu/contraction/paired/columns.h"

TAILFUSE_TABLE(paired::OwnKernels, pack_rows, share_squares, choose_factors, pack_panel,
               multiply_pairs, equalise_rows, equalise_sums, equalise_columns,
               multiply_cell_pairs<>)
