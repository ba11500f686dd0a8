// The order in which a back end starts its stages.
#pragma once

#include <optional>
#include <queue>
#include <utility>

#include "ir/graph.h"

namespace tailfuse::plan {

class Agenda {
 public:
  // Views and joins are passive, and so is whatever `also_passive` lists.
  explicit Agenda(const ir::Graph& graph, const std::vector<Id>& also_passive = {});

  // Takes a node whose operands are all done. The caller must finish it.
  std::optional<Id> next();
  void finish(Id id);

  std::span<const Id> users(Id id) const { return users_[id]; }
  // Planned already: the node is a constant, or in memory if anything later needs it.
  bool is_done(Id id) const { return done_[id]; }
  // No stage computes it as a step, so it is done as soon as its operands are.
  bool is_passive(Id id) const { return passive_[id]; }

 private:
  const ir::Graph& graph_;
  ir::Users users_;
  std::vector<bool> done_;
  std::vector<bool> passive_;
  std::vector<int> missing_;         // For each node, its operands that are not done.
  using Ready = std::pair<int, Id>;  // By priority, then in the graph's order.
  std::priority_queue<Ready, std::vector<Ready>, std::greater<>> ready_;
};

}  // namespace tailfuse::plan
