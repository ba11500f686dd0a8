// One thread's sums for one pane of the weights' gradient.
#pragma once

#include "cpu/routine/gradient/operands.h"
#include "cpu/routine/gradient/weight_plan.h"

namespace tailfuse::cpu::gradient {

class PaneSum {
 public:
  PaneSum(const Operands& operands, const OwnKernels& kernels)
      : kernels_(kernels), x_(operands, 0), g_(operands, 1) {}

  // Of the sums, which lie as [input channel][tap][output channel], with one input channel if the
  // plan is lanewise.
  static Index floats(const WeightPlan& plan);

  // Writes the sums over these chunks. Returns the sum of their squares that terms with random
  // signs would give, if the plan is fast.
  double run(const WeightPlan& plan, WeightPlan::Pane pane, Range chunks, float* sums);

 private:
  // A chunk's operands, for one point after another.
  struct Terms {
    Packed x;
    Packed g;
    Index count = 1;
    double squares = 0;
  };

  Fetch fetch_for(const WeightPlan& plan, WeightPlan::Pane pane, const Box& chunk) const;
  Terms load(const WeightPlan& plan, WeightPlan::Pane pane, const Box& chunk);
  std::pair<Packed, double> to_points(const WeightPlan& plan, Change change, const Packed& given,
                                      Box box, Scratch& room) const;
  void list(const WeightPlan& plan, Index channels, const Box& chunk, const Strides& strides);

  const OwnKernels& kernels_;
  Packer x_;
  Packer g_;
  Scratch x_points_;
  Scratch g_points_;
  Scratch by_point_;
  std::vector<Index> terms_;
  std::vector<Index> taps_;
  std::vector<Row> rows_;
  Axes listed_;  // The extents of the chunk that those are for.
};

}  // namespace tailfuse::cpu::gradient
