// The cost model: rough cycle counts, good enough to rank algorithms and tiles.
#pragma once

#include "plan/plan.h"

namespace tailfuse::plan {

class CostModel {
 public:
  CostModel(const Plan& plan, const Stage& stage, const Machine& machine);

  // Sets the stage's `cycles` for its current tile, and the choices that follow from the tile.
  void evaluate(Stage& stage);

  // Strassen's products are not in that. This adds them, after grouping the tiles into blocks.
  void choose_block(Stage& stage) const;

 private:
  // For one tile. It adds the scratch memory that it needs.
  double tail_cycles(const Stage& stage, double& scratch_bytes) const;
  // How many tasks' time the stage takes.
  double rounds(const Stage& stage) const;
  double cells(const Stage& stage, int step) const;

  const ir::Graph& graph_;
  Machine machine_;
  std::vector<Shape> strides_;  // For each step, of what it loads or stores.
  Shape input_strides_;
  double head_cycles_ = 0;  // For each cell of the input.
  double tile_cycles_ = 0;
  std::vector<std::vector<Range>> ranges_;  // Of a typical tile, by axis and step.
};

}  // namespace tailfuse::plan
