#pragma once

#include "cpu/schedule/schedule.h"

namespace tailfuse::cpu {

// A box of about so many rows and columns in a linear layer's output, whose rows have many axes.
Shape matrix_box(const Shape& domain, Index rows, Index columns);

// Gives the stage the cheapest tile that a local search finds.
void choose_tile(const Schedule& plan, const Machine& machine, Stage& stage);
// Chooses again, for a stage that was tiled for all cores, unless that could change its results.
void tile_for_threads(const Schedule& plan, const Machine& machine, Stage& stage);

// Gives the stage this tile, enlarged as far as its steps require.
void set_tile(const ir::Graph& graph, const Shape& tile, Stage& stage);

// The same, with the choices and the cost that follow from the tile.
void force_tile(const Schedule& plan, const Machine& machine, const Shape& tile, Stage& stage);

}  // namespace tailfuse::cpu
