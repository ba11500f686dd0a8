// What a rule works with. A pass copies the graph node by node, and offers each node to the rule
// with its operands already copied; the rule may add other nodes and name one as the replacement.
// No node is ever changed, so a rule cannot harm a value's other users.
#pragma once

#include <optional>
#include <unordered_map>
#include <utility>

#include "rewrite/rewrite.h"

namespace tailfuse::rewrite {

using ir::Id;
using ir::Kind;
using ir::Node;
using ir::Op;

class Editor;
using Rule = std::optional<Id> (*)(Editor& editor, const Node& node);

class Editor {
 public:
  // Replaces result.graph, dropping what no output needs.
  static void apply(Rule rule, Result& result, bool allow_guards);

  // By value, because adding a node moves the others.
  Node operator[](Id id) const { return graph_[id]; }
  const ir::Graph& graph() const { return graph_; }
  bool has_one_user(Id id) const { return users_[id] == 1; }

  // Each of these returns an equal node instead, if there is one.
  Id add(Node node);
  Id add(Op op, std::vector<Id> operands, Attributes attributes = {});
  Id constant(double value);
  Id reshape(Id id, const Shape& shape);

  // Whether the value is known to meet the condition, or each call will now check that it does.
  bool ensure(Id id, Condition condition);
  void note(std::string text) { result_.notes.push_back(std::move(text)); }

 private:
  Editor(Result& result, bool allow_guards) : result_(result), allow_guards_(allow_guards) {}
  static void copy_live_nodes(Rule rule, Result& result, bool allow_guards);

  Result& result_;
  bool allow_guards_;
  ir::Graph graph_;
  std::vector<int> users_;
  std::unordered_multimap<std::size_t, Id> by_hash_;
};

// Whether a map's operand, broadcast to `rank`, changes along any of `axes`.
bool varies_along(const Node& operand, int rank, const Shape& axes);

// The axes from `first` up to `end`.
Shape axis_range(int first, int end);

}  // namespace tailfuse::rewrite
