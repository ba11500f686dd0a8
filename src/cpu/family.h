// What the runners of one graph share, whatever sizes its dimensions have.
#pragma once

#include <functional>

#include "base/fork.h"
#include "base/latest.h"
#include "cpu/executable.h"
#include "cpu/frozen.h"
#include "cpu/schedule/batch_split.h"
#include "cpu/segmented.h"
#include "ir/binder.h"
#include "rewrite/rewrite.h"

namespace tailfuse::cpu {

// What the public options leave out. It lets tests run a program on any kernels and schedules, and
// see how each fared.
struct Tuning {
  const Kernels* kernels = nullptr;  // By default the best.
  std::function<decltype(make_schedule)> planner = make_schedule;
  std::function<void(const Schedule&, const Report&)> observer{};
  Training training{};
};

// It serves all sizes that meet its graph's requirements.
struct Rewritten : rewrite::Result {
  Prelude prelude{};
  bool allows_guards = false;
  Shape cuts{};  // As in BatchPart.
  std::unique_ptr<const Segmented>
      segmented{};  // If there is one, it runs in place of a whole plan.
};

class Runner;

class Family {
 public:
  Family(ir::Graph graph, const Options& options, Tuning chosen);

  const ir::Graph& graph() const { return binder_.graph(); }  // At its example sizes.
  void show(const BatchPart& part, const std::function<void(const ir::Graph&)>& look) const;
  std::shared_ptr<const Rewritten> rewritten(const ir::Graph& graph, const Shape& cuts,
                                             bool allow_guards) const;
  // For each part of a split batch. Batches of several sizes have parts of one.
  std::shared_ptr<const Runner> runner_for(const BatchPart& part, int cores) const;

  const Policy policy;
  const Tuning tuning;
  const Kernels& kernels;
  // For each source, whether it may lie at any address. Weights and tables may, as only loads that
  // take any address read them. A call would otherwise copy a checkpoint that is mapped so.
  const std::vector<bool> reads_unaligned;
  mutable CautionGuess caution;

 private:
  struct Caches {
    Latest<Rewritten> rewritten;
    Latest<Runner> parts;
  };
  Dtype least_precision_;
  ir::Binder binder_;
  ForkSafe<Caches> caches_;
};

}  // namespace tailfuse::cpu
