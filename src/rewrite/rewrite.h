// From the graph that a user wrote to an equal, cheaper one made of primitives.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace tailfuse::rewrite {

// A moderate number is so small that its last bit is far below the tolerance.
enum class Condition : std::uint8_t { finite, positive_and_finite, moderate };

struct Interval {
  float lowest = 0;
  float highest = 0;

  bool contains(float value) const { return value >= lowest && value <= highest; }
};

Interval interval_of(Condition condition);

// What a rewrite assumed about every element of one input. Each call has to check it.
struct Guard {
  int source = 0;  // Position among the graph's sources.
  Condition condition = Condition::finite;

  bool operator==(const Guard&) const = default;
};

struct Result {
  // Has the same sources, and the outputs that are not empty. Holds no composite op. Reductions
  // keep their axes, and a map's tensor operands all have its rank, which is at least 1.
  // Only sources, conversions and ops that move their elements have a type of 16 bits.
  // Its requirements say at which other sizes the rewrites would give the same.
  ir::Graph graph;
  std::vector<Guard> guards;
  // Whether the graph has one more output, of one element: the probe. It is finite only if what the
  // rewrites assumed of computed values holds. If not, the call must run again without guards.
  bool probed = false;
  std::vector<std::string> notes;  // One for each optional rewrite that was applied.
};

// What the back end does that bears on the rewrites.
struct Target {
  bool rounds_operands = false;  // Of contractions. No rewrite may alter them before that.
  bool frozen = false;           // It computes once what depends on params alone.
  bool budgeted = false;         // It holds folds to the error budget.
  bool keeps_sums = false;       // It cannot, and so takes no fold that trades accuracy.
  bool interprets = false;       // It runs a tail op by op, on tiles that may hold long rows.
  bool has_winograd = false;
  bool has_bf16_dots = false;
  Dtype least_precision = Dtype::float32;  // To which it may round the operands of a contraction.
};

// Of the rewrites that can be turned off.
std::vector<std::string_view> names();

// `forced` turns rewrites on or off by name. Without `allow_guards`, the result holds for any
// input.
Result run(const ir::Graph& graph, const std::map<std::string, bool>& forced, bool allow_guards,
           Target target = {});

// A line for each rewrite and each check.
std::string describe(const Result& result);

}  // namespace tailfuse::rewrite
