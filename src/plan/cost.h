// The cost model: rough cycle counts, good enough to rank tiles.
#pragma once

#include "plan/plan.h"

namespace tailfuse::plan {

class CostModel {
 public:
  CostModel(const Plan& plan, const Stage& stage, const Machine& machine);

  // Sets the stage's `cycles` for its current tile, and the choices that follow from the tile.
  void evaluate(Stage& stage);

  // For reading or writing `floats` in one sweep, on all threads.
  static double memory_cycles(double floats, const Machine& machine);

 private:
  // For one tile. Each adds the scratch memory that it needs.
  double tail_cycles(const Stage& stage, double& scratch_bytes) const;
  double contraction_cycles(Stage& stage, double& scratch_bytes) const;
  double cycles_per_cell(double footprint) const;
  double cells(const Stage& stage, int step) const;

  const ir::Graph& graph_;
  Machine machine_;
  std::vector<Shape> strides_;  // For each step, of what it loads or stores.
  Shape input_strides_;
  std::vector<std::vector<Range>> ranges_;  // Of a typical tile, by axis and step.
};

}  // namespace tailfuse::plan
