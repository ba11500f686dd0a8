// A plan, ready to run on the CPU.
#pragma once

#include <deque>

#include "cpu/accounts.h"
#include "cpu/ladder.h"

namespace tailfuse::cpu {

// What it took to keep one call within the error budget.
struct Report {
  bool folds_hold = true;  // If not, the outputs are void, and a plan without folds must run.
  int attempts = 0;
  int steps_down = 0;     // Layers that ran another algorithm than planned, in any attempt.
  Index guard_trips = 0;  // Patches and pieces that a guard sent down the direct path.
};

class Executable {
 public:
  Executable(plan::Plan plan, const Kernels& kernels);
  Executable(const Executable&) = delete;  // Its ladders refer to its plan.
  Executable& operator=(const Executable&) = delete;

  const plan::Plan& plan() const { return plan_; }

  // `buffers` are the graph's sources, then its outputs, with the strides that were planned for.
  // Weights that are params are packed once into `frozen`, if it is given.
  Report run(std::vector<float*> buffers, int threads, WeightStore* frozen) const;

 private:
  class Call;

  plan::Plan plan_;
  const Kernels& kernels_;
  Accounts accounts_;
  mutable std::deque<Ladder> ladders_;  // For each stage; they lock themselves.
};

}  // namespace tailfuse::cpu
