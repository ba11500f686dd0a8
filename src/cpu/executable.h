// A plan, ready to run on the CPU.
#pragma once

#include <atomic>
#include <deque>
#include <list>

#include "cpu/accuracy/accounts.h"
#include "cpu/accuracy/caution.h"
#include "cpu/accuracy/ladder.h"
#include "cpu/contraction/weight_store.h"
#include "cpu/stopwatch.h"

namespace tailfuse::cpu {

// What it took to keep one call within the error budget.
struct Report {
  bool folds_hold = true;  // If not, the outputs are void, and a plan without folds must run.
  int attempts = 0;
  int steps_down = 0;      // Layers that ran another method than planned, in any attempt.
  Index screened_out = 0;  // Patches and pieces that a screen sent down the direct path.
  Caution best_guess = 0;
};

class Executable {
 public:
  Executable(Schedule plan, const Kernels& kernels);
  ~Executable();
  Executable(const Executable&) = delete;  // Its ladders refer to its plan.
  Executable& operator=(const Executable&) = delete;

  const Schedule& plan() const { return plan_; }

  // `buffers` are the graph's sources, then its outputs, with the strides that were planned for.
  // A plan that freezes weights packs them once, into `frozen`. Otherwise that is null.
  // The guess has a say in how long the call takes, and none in its results.
  Report run(std::span<void* const> buffers, int threads, WeightStore* frozen,
             Stopwatch::Lane timing = {}, Caution guess = 0) const;
  // Drops what calls have left ready for later ones.
  void rest() const;

 private:
  class Call;

  Schedule plan_;
  const Kernels& kernels_;
  Accounts accounts_;
  bool keeps_threads_;                  // From its first stage to its last.
  mutable std::deque<Ladder> ladders_;  // For each stage; they lock themselves.
  mutable std::mutex mutex_;
  mutable std::list<Call> idle_;
  mutable std::atomic<bool> has_run_ = false;
};

}  // namespace tailfuse::cpu
