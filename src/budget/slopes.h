// What each primitive makes of small, independent errors in one of its operands.
#pragma once

#include <optional>

#include "ir/graph.h"

namespace tailfuse::budget {

struct Slope {
  // The slope is also multiplied by this power of a value's magnitude.
  struct Term {
    Id node = -1;
    double power = 1;
    bool leaks = false;  // See Factor.
  };

  double steepest = 1;
  double typical = steepest;
  std::vector<Term> terms{};
  bool patterned = false;  // See Paths.
  bool blurs = false;      // Each result sums neighbours along every axis of space.
  // If the op is a gate, whose slope is about 1 where its result is positive: the slope elsewhere.
  std::optional<double> shut{};
};

// That of a contraction's input leaves out the weights.
Slope slope_of(const ir::Graph& graph, Id id, int operand);

}  // namespace tailfuse::budget
