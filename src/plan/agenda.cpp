#include "plan/agenda.h"

namespace tailfuse::plan {

Agenda::Agenda(const ir::Graph& graph, const std::vector<Id>& also_passive)
    : graph_(graph), users_(graph.users()), done_(graph.size()) {
  for (Id id = 0; id < graph.size(); ++id) {
    missing_.push_back(length(graph[id].operands));
    passive_.push_back(graph[id].kind() == Kind::view || graph[id].kind() == Kind::join);
  }
  for (const Id id : also_passive) passive_[id] = true;
  for (Id id = 0; id < graph.size(); ++id) {
    if (!graph[id].is_op()) finish(id);
    if (graph[id].is_op() && graph[id].operands.empty()) ready_.emplace(1, id);
  }
}

std::optional<Id> Agenda::next() {
  while (!ready_.empty()) {
    const Id id = ready_.top().second;
    ready_.pop();
    if (done_[id]) continue;
    if (!passive_[id]) return id;
    finish(id);
  }
  return std::nullopt;
}

void Agenda::finish(Id id) {
  done_[id] = true;
  for (const Id user : users_[id]) {
    if (--missing_[user] > 0) continue;
    // Contractions wait for all else, so that their tails find their other operands ready.
    ready_.emplace(passive_[user] ? 0 : graph_[user].kind() == Kind::contraction ? 2 : 1, user);
  }
}

}  // namespace tailfuse::plan
