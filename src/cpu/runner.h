// A graph on tensors in host memory. It plans for each set of strides and thread count that it
// meets.
#pragma once

#include <functional>
#include <list>

#include "base/fork.h"
#include "cpu/executable.h"
#include "cpu/frozen.h"
#include "cpu/schedule/batch_split.h"
#include "rewrite/rewrite.h"

namespace tailfuse::cpu {

// Lets tests run a program on any kernels and schedules, and see how each fared.
struct Tuning {
  const Kernels* kernels = nullptr;  // By default the best.
  std::function<decltype(make_schedule)> planner = make_schedule;
  std::function<void(const Schedule&, const Report&)> observer{};
};

// What the option `rewrites` may name for this back end, beside the rewrites.
std::vector<std::string_view> option_names();

// The tensors that it is given fit the graph, and have explicit strides.
class Runner {
 public:
  // It plans for so many cores, whatever the threads of a call.
  Runner(const ir::Graph& graph, const Options& options, Tuning tuning, int cores,
         bool may_split = true);

  void run(const std::vector<Input>& inputs, const std::vector<Output>& outputs, int threads,
           const ForkSafe<FrozenStore>* frozen, Stopwatch::Lane timing = {}) const;
  // An input without data is taken to pass its guards.
  std::string explain(const std::vector<Input>& inputs, const std::vector<Output>& outputs,
                      int threads) const;

 private:
  // What a schedule depends on, beside the graph.
  struct Key {
    Shape strides;  // Of all tensors in a row, since a network has hundreds.
    int threads = 1;
    bool guards_hold = true;

    bool operator==(const Key&) const = default;
  };

  struct Rewritten : rewrite::Result {
    Prelude prelude{};
  };

  struct Caches {
    std::mutex unguarded_mutex;
    std::optional<Rewritten> unguarded;
    std::mutex mutex;
    std::list<std::pair<Key, std::shared_ptr<const Executable>>> executables;  // Latest first.
  };

  Rewritten rewrite(bool allow_guards) const;
  const Rewritten& rewritten(const Key& key) const;
  Key key_of(const std::vector<Input>& inputs, const std::vector<Output>& outputs,
             int threads) const;
  std::vector<Shape> strides_of(const Key& key) const;
  std::shared_ptr<const Executable> executable(const Key& key) const;
  bool attempt(const Key& key, const std::vector<Input>& inputs, const std::vector<Output>& outputs,
               const ForkSafe<FrozenStore>* store, Stopwatch::Lane timing) const;

  const ir::Graph& graph_;
  Policy policy_;
  Tuning tuning_;
  int cores_;
  Rewritten guarded_;
  const Kernels& kernels_;
  std::optional<BatchSplit> split_;
  std::unique_ptr<const Runner> part_;  // If the batch is split, this runs each part instead.
  ForkSafe<Caches> caches_;
};

}  // namespace tailfuse::cpu
