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
  // It plans for so many cores, whatever the threads of a call. A part of a batch has `cuts`.
  Runner(const ir::Graph& graph, const Family& family, int cores, const Shape* cuts = nullptr);

  void run(const std::vector<Input>& inputs, const std::vector<Output>& outputs, int threads,
           const ForkSafe<FrozenStore>* frozen, Stopwatch::Lane timing = {}) const;
  // An input without data is taken to pass its guards.
  std::string explain(const std::vector<Input>& inputs, const std::vector<Output>& outputs,
                      int threads) const;
  int cores() const { return cores_; }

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

  Key key_of(const std::vector<Input>& inputs, const std::vector<Output>& outputs,
             int threads) const;
  std::string explain_part(const std::vector<Input>& inputs, const std::vector<Output>& outputs,
                           int threads) const;
  std::vector<Shape> strides_of(const Key& key, const Rewritten& rewritten) const;
  std::shared_ptr<const Planned> planned(const Key& key) const;
  bool attempt(const Key& key, const std::vector<Input>& inputs, const std::vector<Output>& outputs,
               const ForkSafe<FrozenStore>* store, Stopwatch::Lane timing) const;

  const ir::Graph& graph_;
  const Family& family_;
  int cores_;
  Shape cuts_;
  Index parts_ = 0;
  std::shared_ptr<const Runner> part_;  // If the batch is split, this runs each part instead.
  std::shared_ptr<const Runner> rest_;
  std::shared_ptr<const Rewritten> guarded_;
  ForkSafe<Latest<Planned>> plans_;
};

}  // namespace tailfuse::cpu
