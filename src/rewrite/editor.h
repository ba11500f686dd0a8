// What a rule works with. A pass copies the graph node by node, and offers each node to the rule
// with its operands already copied; the rule may add other nodes and name one as the replacement.
// No node is ever changed, so a rule cannot harm a value's other users.
//
// Extents are sizes, so one rewriting serves all shapes at which the rules would decide the same.
// A rule fixes a size only where it cannot do without its value.
#pragma once

#include <optional>
#include <set>
#include <utility>

#include "ir/traced.h"
#include "rewrite/rewrite.h"

namespace tailfuse::rewrite {

using ir::Size, ir::Sizes, ir::TracedGraph;
using Attributes = ir::TracedAttributes;
using Node = ir::TracedNode;

// Which nodes a rule sees.
enum class Offers : std::uint8_t { all, floats, floats_that_may_round };

// A rewriting in progress.
struct Draft {
  TracedGraph graph;
  std::vector<Guard> guards{};
  std::vector<std::string> notes{};
  bool allow_guards = false;
  Target target{};
  int contractions = 0;
  bool forced = false;  // The present rule applies even where it does not pay.
  Offers offers = Offers::floats;
  std::vector<Id> watched{};  // What the probe will cover.
};

class Editor;
using Rule = std::optional<Id> (*)(Editor& editor, const Node& node);

class Editor {
 public:
  // Replaces the graph, dropping what no output needs.
  static void apply(Rule rule, Draft& draft);

  const Node& operator[](Id id) const { return graph_[id]; }
  const TracedGraph& graph() const { return graph_; }
  // A node that a rule has just made counts no users yet.
  bool has_one_user(Id id) const { return users_[id] <= 1 && !is_watched(id); }
  int uses(Id id) const { return users_[id]; }
  bool is_forced() const { return draft_.forced; }
  bool is_budgeted() const { return draft_.target.budgeted; }
  bool is_interpreted() const { return draft_.target.interprets; }
  // Whether the value is computed once and for all, so that work on it costs nothing.
  bool is_frozen(Id id) const { return draft_.target.frozen && made_of_params_[id]; }
  // Whether a rule may change the contraction's operands, and watch what comes of it.
  bool may_alter_operands(Id contraction) const {
    return users_[contraction] <= 1 && may_alter_operands(graph_[contraction]);
  }
  // The same for the node that the rule is replacing.
  bool may_alter_operands(const Node& node) const;

  // Each of these returns an equal node instead, if there is one.
  Id add(Node node);
  Id add(Op op, std::vector<Id> operands, Attributes attributes = {});
  Id constant(double value);
  Id reshape(Id id, const Sizes& shape);
  Id with_rank(Id id, int rank);  // At least, by leading axes of extent 1.
  Id broadcast(Id id, const Sizes& shape);
  Id permute(Id id, Shape axes);
  Id full(const Sizes& shape, double value, Dtype dtype = Dtype::float32);
  Id with_operands(const Node& node, std::vector<Id> operands);

  // Whether the value is known to meet the condition, or each call will now check that it does.
  bool ensure(Id id, Condition condition);
  // Has the probe fail unless every element of the value is finite.
  void watch(Id id) { watched_.insert(id); }
  void unwatch(Id id) { watched_.erase(id); }
  void note(std::string text) { draft_.notes.push_back(std::move(text)); }

 private:
  explicit Editor(Draft& draft);
  // Returns whether it has done more than copy.
  static bool copy_live_nodes(Rule rule, Draft& draft);
  std::optional<Id> find_equal(const Node& node) const;
  Id enter(Id id);  // A node that the graph has just got.
  bool is_watched(Id id) const { return watched_.contains(id); }

  Draft& draft_;
  std::set<Id> watched_;
  Id at_stake_ = -1;  // What the present node reads.
  // Of new nodes: the present one's, and for a contraction that of the one which it replaces.
  Id origin_ = -1;
  Id contraction_origin_ = -1;
  TracedGraph graph_;
  std::vector<int> users_;
  std::vector<bool> made_of_params_;
  // The latest node with each hash, and for each node the one before it.
  std::vector<Id> by_hash_;
  std::vector<Id> earlier_;
};

// Whether a map's operand, broadcast to `rank`, may change along any of `axes`.
bool varies_along(const Node& operand, int rank, const Shape& axes);

// Whether a map's operand changes along any axis of the contraction's result but that one.
bool varies_within_channel(const Node& operand, const Node& product);

// At all sizes. It requires nothing.
bool are_alike(std::span<const Size> a, std::span<const Size> b);

// The axes of the permute that transposes matrices.
Shape last_two_swapped(int rank);

bool is_empty(const Node& node);

// As ir::flops.
Size flops_of(const TracedGraph& graph, const Node& contraction);

// The axes from `first` up to `end`.
Shape axis_range(int first, int end);

}  // namespace tailfuse::rewrite
