// A graph on tensors in host memory. It plans for each set of strides and thread count that it
// meets.
#pragma once

#include "cpu/family.h"

namespace tailfuse::cpu {

// What the option `rewrites` may name for this back end, beside the rewrites.
std::vector<std::string_view> option_names();

// The tensors that it is given fit the graph, and have explicit strides.
class Runner {
 public:
  // It plans for so many cores, whatever the threads of a call. It fails if the graph cannot take
  // the sizes.
  Runner(const Family& family, BatchPart served, int cores, bool may_split);

  void run(const std::vector<TypedInput>& inputs, const std::vector<TypedOutput>& outputs,
           int threads, const ForkSafe<FrozenStore>* frozen, Stopwatch::Lane timing = {}) const;
  // An input without data is taken to pass its guards.
  std::string explain(const std::vector<TypedInput>& inputs,
                      const std::vector<TypedOutput>& outputs, int threads) const;
  const ir::Ends& ends() const { return ends_; }
  bool serves(const BatchPart& part, int cores) const { return part == served_ && cores == cores_; }

 private:
  // What a schedule depends on, beside the graph.
  struct Key {
    Shape strides;  // Of all tensors in a row, since a network has hundreds.
    int threads = 1;
    bool guards_hold = true;

    bool operator==(const Key&) const = default;
  };

  struct Planned {
    Key key;
    std::shared_ptr<const Rewritten> rewritten;
    Executable executable;
  };

  // These take the tensors of a whole batch, and the number of the part that this runner serves.
  void run_part(const std::vector<TypedInput>& inputs, const std::vector<TypedOutput>& outputs,
                Index part, int threads, const ForkSafe<FrozenStore>* frozen,
                Stopwatch::Lane timing) const;
  Key key_of(const std::vector<TypedInput>& inputs, const std::vector<TypedOutput>& outputs,
             Index part, int threads) const;
  std::string explain_part(const std::vector<TypedInput>& inputs,
                           const std::vector<TypedOutput>& outputs, int threads) const;
  std::vector<Shape> strides_of(const Key& key, const Rewritten& rewritten) const;
  Schedule schedule(ir::Graph graph, const std::vector<Shape>& strides, const Key& key,
                    Policy policy) const;
  std::shared_ptr<const Planned> planned(const Key& key) const;
  void walk_segments(const Key& key, std::span<void* const> buffers, bool shares_plans,
                     const Segmented::Visit& visit) const;
  bool has_segments(const Key& key) const { return key.guards_hold && guarded_->segmented; }
  bool attempt(const Key& key, const std::vector<TypedInput>& inputs,
               const std::vector<TypedOutput>& outputs, Index part,
               const ForkSafe<FrozenStore>* store, Stopwatch::Lane timing) const;

  const Family& family_;
  int cores_;
  BatchPart served_;
  ir::Ends ends_;
  bool is_tiny_ = false;
  Index parts_ = 0;
  std::shared_ptr<const Runner> part_;  // If the batch is split, this runs each part instead.
  std::shared_ptr<const Runner> rest_;
  std::shared_ptr<const Rewritten> guarded_;
  ForkSafe<Latest<Planned>> plans_;
  mutable std::atomic<bool> has_served_ = false;  // As the part of a whole batch.
};

}  // namespace tailfuse::cpu
