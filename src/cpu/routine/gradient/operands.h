// Reads boxes of a gradient's two operands into scratch, with their channels innermost.
#pragma once

#include "cpu/routine/routine.h"

namespace tailfuse::cpu::gradient {

// A box of a tensor, which may reach into its padding.
struct Packed {
  float* data = nullptr;
  Strides strides{};  // Of the positions.
  Index floats = 0;
};

// What the threads share. The first is the layer's input, with its intake, and the second the
// gradient of its result.
class Operands {
 public:
  explicit Operands(const Job& job)
      : job_(job),
        layout_(job.kernels, job.stage),
        intakes_{{{job.graph, job.stage.intake, job.resources.tensors},
                  {job.graph, Intake{job.node.operands[1]}, job.resources.tensors}}} {}

  void start_call() {
    for (IntakeOperands& intake : intakes_) intake.bind(job_.resources.tensors);
  }
  const TileLayout& layout() const { return layout_; }

 private:
  friend class Packer;

  const Job& job_;
  TileLayout layout_;
  std::array<IntakeOperands, 2> intakes_;
};

// One thread's, for one operand.
class Packer {
 public:
  Packer(const Operands& operands, int index)
      : source_(operands.intakes_.at(index).source),
        has_gathers_(operands.intakes_.at(index).has_gathers),
        layout_(operands.layout_),
        shape_(operands.job_.operand(index).shape),
        reader_(layout_, operands.intakes_.at(index)) {}

  // Each position takes `pitch` floats. Padding is 0, and so are spare lanes of a whole cell.
  Packed read(const Box& box, Index pitch);
  // The floats in memory from the box's first value to its last. It is empty if it has wide gaps.
  std::span<const float> stretch(const Box& box) const;

 private:
  const Tensor& source_;
  bool has_gathers_;
  const TileLayout& layout_;
  const Shape& shape_;
  Reader reader_;
  Scratch scratch_;
};

}  // namespace tailfuse::cpu::gradient
