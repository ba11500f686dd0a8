#include "rewrite/editor.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "ir/deciding.h"
#include "rewrite/freeze.h"

namespace tailfuse::rewrite {
namespace {

std::size_t hash(const Node& node) {
  constexpr std::size_t kOddMultiplier = 0x9E3779B97F4A7C15;
  std::size_t sum = std::bit_cast<std::uint64_t>(node.value) + static_cast<std::size_t>(node.op);
  for (const Id operand : node.operands) sum = sum * kOddMultiplier + operand;
  return sum;
}

bool same(const Node& a, const Node& b) {
  return a.op == b.op && a.operands == b.operands && a.attributes == b.attributes &&
         a.has_float_mask == b.has_float_mask && a.scoring == b.scoring &&
         a.precision == b.precision && a.folding.precision == b.folding.precision &&
         a.must_round == b.must_round &&
         std::bit_cast<std::uint64_t>(a.value) == std::bit_cast<std::uint64_t>(b.value) &&
         std::signbit(a.attributes.fill) == std::signbit(b.attributes.fill);
}

// Counts the uses by non-empty outputs, by the probe, and by the nodes that those need.
std::vector<int> live_uses(const TracedGraph& graph, const std::vector<Id>& watched) {
  std::vector<int> uses(graph.size());
  for (const Id id : watched) ++uses[id];
  for (const Id output : graph.outputs()) uses[output] += is_empty(graph[output]) ? 0 : 1;
  for (Id id = graph.size() - 1; id >= 0; --id) {
    if (uses[id] == 0) continue;
    for (const Id operand : graph[id].operands) ++uses[operand];
  }
  return uses;
}

}  // namespace

Editor::Editor(Draft& draft) : draft_(draft), by_hash_(2 * draft.graph.size() + 1, -1) {
  graph_.trace = draft.graph.trace;
}

void Editor::apply(Rule rule, Draft& draft) {
  if (copy_live_nodes(rule, draft)) copy_live_nodes(nullptr, draft);
}

bool Editor::copy_live_nodes(Rule rule, Draft& draft) {
  TracedGraph& old = draft.graph;
  const std::vector<int> uses = live_uses(old, draft.watched);
  const auto spared =
      draft.offers == Offers::floats_that_may_round ? ir::deciding_nodes(old) : std::vector<bool>();
  Editor editor(draft);
  bool has_changed = false;
  std::vector<Id> moved(old.size(), -1);
  for (Id id = 0; id < old.size(); ++id) {
    if (uses[id] == 0 && old[id].kind() != Kind::source) continue;
    old.renumber_operands(id, moved);
    const Node& node = old[id];
    if (!node.operands.empty()) editor.at_stake_ = node.operands[0];
    editor.origin_ = editor.contraction_origin_ = node.origin;
    for (const Id operand : node.operands) {
      if (node.kind() != Kind::contraction && editor.graph_[operand].kind() == Kind::contraction)
        editor.contraction_origin_ = editor.graph_[operand].origin;
    }
    const bool is_offered = rule != nullptr && (node.is_float() || draft.offers == Offers::all) &&
                            (spared.empty() || !spared[id]);
    const std::optional<Id> replacement = is_offered ? rule(editor, node) : std::nullopt;
    const std::optional<Id> found = replacement ? replacement : editor.find_equal(node);
    moved[id] = found ? *found : editor.enter(editor.graph_.add_from(old, id));
    has_changed = has_changed || replacement || editor.graph_.size() != id + 1;
    editor.users_[moved[id]] += uses[id];
  }
  for (const Id output : old.outputs()) {
    if (moved[output] >= 0 && !is_empty(editor.graph_[moved[output]]))
      editor.graph_.add_output(moved[output]);
  }
  for (const Id id : draft.watched) editor.watch(moved[id]);
  draft.watched.assign(editor.watched_.begin(), editor.watched_.end());
  draft.graph = std::move(editor.graph_);
  return has_changed;
}

std::optional<Id> Editor::find_equal(const Node& node) const {
  if (node.kind() == Kind::source) return std::nullopt;
  for (Id id = by_hash_[hash(node) % by_hash_.size()]; id >= 0; id = earlier_[id]) {
    if (same(graph_[id], node)) return id;
  }
  return std::nullopt;
}

Id Editor::enter(Id id) {
  const Node& node = graph_[id];
  const bool may_repeat = node.kind() != Kind::source;
  earlier_.push_back(may_repeat ? std::exchange(by_hash_[hash(node) % by_hash_.size()], id) : -1);
  users_.push_back(0);
  made_of_params_.push_back(is_made_of_params(node, made_of_params_));
  return id;
}

Id Editor::add(Node node) {
  if (const std::optional<Id> equal = find_equal(node)) return *equal;
  if (node.origin < 0)
    node.origin = node.kind() == Kind::contraction ? contraction_origin_ : origin_;
  return enter(graph_.add(std::move(node)));
}

Id Editor::add(Op op, std::vector<Id> operands, Attributes attributes) {
  return add({.op = op, .operands = std::move(operands), .attributes = std::move(attributes)});
}

Id Editor::constant(double value) { return add({.op = Op::constant, .value = value}); }

Id Editor::reshape(Id id, const Sizes& shape) {
  while (graph_[id].op == Op::reshape) id = graph_[id].operands[0];
  return graph_[id].shape == shape ? id : add(Op::reshape, {id}, {.shape = shape});
}

Id Editor::with_rank(Id id, int rank) {
  const Node& node = graph_[id];
  if (node.op == Op::constant || node.rank() >= rank) return id;
  Sizes shape = node.shape;
  shape.insert(shape.begin(), rank - node.rank(), 1);
  return reshape(id, shape);
}

Id Editor::broadcast(Id id, const Sizes& shape) {
  id = with_rank(id, length(shape));
  return are_alike(graph_[id].shape, shape) ? id : add(Op::broadcast, {id}, {.shape = shape});
}

Id Editor::permute(Id id, Shape axes) {
  const Node& own = graph_[id];
  if (own.op == Op::constant) return id;
  if (own.op == Op::permute) {
    id = own.operands[0];
    for (Index& axis : axes) axis = own.attributes.axes[axis];
  }
  return std::ranges::is_sorted(axes) ? id : add(Op::permute, {id}, {.axes = axes});
}

Id Editor::full(const Sizes& shape, double value, Dtype dtype) {
  return broadcast(add(Op::full, {}, {.fill = value, .dtype = dtype}), shape);
}

Id Editor::with_operands(const Node& node, std::vector<Id> operands) {
  return add({.op = node.op,
              .operands = std::move(operands),
              .attributes = node.attributes,
              .has_float_mask = node.has_float_mask,
              .precision = node.precision});
}

bool Editor::may_alter_operands(const Node& node) const {
  return draft_.allow_guards && ir::has_weights(node) && !draft_.target.rounds_operands &&
         !is_empty(graph_[node.operands[0]]);
}

bool Editor::ensure(Id id, Condition condition) {
  const Id root = graph_.view_root(id);
  if (graph_[root].op == Op::constant)
    return interval_of(condition).contains(static_cast<float>(graph_[root].value));
  if (!draft_.allow_guards) return false;
  if (graph_[root].kind() == Kind::source) {
    const auto position =
        std::ranges::lower_bound(graph_.sources(), root) - graph_.sources().begin();
    const Guard guard{static_cast<int>(position), condition};
    std::vector<Guard>& guards = draft_.guards;
    if (std::ranges::count(guards, guard) == 0) guards.push_back(guard);
    return true;
  }
  // Trained networks do have negative scales and large shifts, and a failed probe repeats them
  // whole.
  if (!is_forced() && condition != Condition::finite && draft_.contractions > 2) return false;
  // A probe adds a few small stages, which pay only beside much larger ones.
  if (!is_forced() && !is_frozen(id)) {
    const Size at_stake = element_count(graph_[at_stake_].shape);
    if (at_stake < 1024 * element_count(graph_[id].shape) || at_stake < 1 << 17) return false;
  }
  if (condition == Condition::positive_and_finite) id = add(Op::log, {id});
  if (condition == Condition::moderate) id = add(Op::exp, {add(Op::abs, {id})});
  watch(id);
  return true;
}

bool varies_within_channel(const Node& operand, const Node& product) {
  Shape others = axis_range(0, product.rank());
  others.erase(others.begin() + channel_axis(product));
  return varies_along(operand, product.rank(), others);
}

bool varies_along(const Node& operand, int rank, const Shape& axes) {
  return std::ranges::any_of(axes, [&](Index axis) {
    const Index own = axis - (rank - operand.rank());
    return own >= 0 && !alike(operand.shape[own], 1);
  });
}

bool are_alike(std::span<const Size> a, std::span<const Size> b) {
  return std::ranges::equal(a, b, [](const Size& x, const Size& y) { return alike(x, y); });
}

Shape last_two_swapped(int rank) {
  Shape axes = axis_range(0, rank);
  std::swap(axes[rank - 2], axes[rank - 1]);
  return axes;
}

bool is_empty(const Node& node) { return std::ranges::count(node.shape, Size{0}) > 0; }

Size flops_of(const TracedGraph& graph, const Node& contraction) {
  const Sizes& weights = graph[contraction.operands[1]].shape;
  const Node& visited =
      contraction.op == Op::conv_transpose ? graph[contraction.operands[0]] : contraction;
  return 2 * element_count(visited.shape) *
         element_count(Sizes(weights.begin() + 1, weights.end()));
}

Shape axis_range(int first, int end) {
  Shape axes(end - first);
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

}  // namespace tailfuse::rewrite
