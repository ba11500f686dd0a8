// A plan, ready to run on the CPU.
#pragma once

#include <deque>

#include "cpu/contractor.h"

namespace tailfuse::cpu {

class Executable {
 public:
  Executable(plan::Plan plan, const Kernels& kernels);
  Executable(const Executable&) = delete;  // Its phase tables refer to its plan.
  Executable& operator=(const Executable&) = delete;

  const plan::Plan& plan() const { return plan_; }

  // `buffers` are the graph's sources, then its outputs, with the strides that were planned for.
  // Weights that are params are packed once into `frozen`, if it is given.
  void run(std::vector<float*> buffers, int threads, WeightStore* frozen) const;

  // How often so far a guard has sent a patch or a tile down the direct path.
  Index guard_trips() const;

 private:
  void run_stage(int s, const std::vector<float*>& buffers, int threads, WeightStore* frozen) const;

  plan::Plan plan_;
  const Kernels& kernels_;
  mutable std::deque<ContractionTables> tables_;  // For each stage; they lock themselves.
};

}  // namespace tailfuse::cpu
