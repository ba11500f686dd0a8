// matmul(softmax(maps(matmul(q, k^T))), v) == attend(q, k, v), where nothing else reads the scores.
// Reshapes in between may regroup the leading axes, as PyTorch does to multiply in three.
#include <cmath>
#include <map>

#include "rewrite/rules.h"

namespace tailfuse::rewrite {
namespace {

using ir::Scoring;

constexpr int kMostMaps = 20;

Sizes leading(const Node& node) { return {node.shape.begin(), node.shape.end() - 2}; }

Sizes with_matrix(Sizes lead, const Node& like) {
  lead.insert(lead.end(), like.shape.end() - 2, like.shape.end());
  return lead;
}

bool keeps_matrices(const Editor& editor, const Node& node) {
  if (node.op != Op::reshape || node.rank() < 2) return false;
  const Node& x = editor[node.operands[0]];
  return x.rank() >= 2 && with_matrix({}, x) == with_matrix({}, node);
}

// It is pushed through views, so that the operand of the spelled transpose comes out again.
Id transposed(Editor& editor, Id id) {
  const Node& node = editor[id];
  if (node.op != Op::broadcast && !keeps_matrices(editor, node))
    return editor.permute(id, last_two_swapped(node.rank()));
  Sizes shape = node.shape;
  std::swap(shape.back(), shape.end()[-2]);
  const Id x = transposed(editor, node.operands[0]);
  return node.op == Op::reshape ? editor.reshape(x, shape) : editor.broadcast(x, shape);
}

// The other operand, if the node multiplies it by a number that can join `scale` without harm.
std::optional<Id> take_factor(const Editor& editor, const Node& node, double& scale) {
  for (int i = node.op == Op::mul ? 0 : 1; i < 2 && (node.op == Op::mul || node.op == Op::div);
       ++i) {
    const Node& number = editor[node.operands[i]];
    if (number.op != Op::constant) continue;
    const double next = node.op == Op::mul ? scale * number.value : scale / number.value;
    if (!std::isnormal(next) || std::abs(next) < 1e-4 || std::abs(next) > 16) break;
    scale = next;
    return node.operands[1 - i];
  }
  return std::nullopt;
}

Id unscaled(Editor& editor, Id id, double& scale) {
  const Node& node = editor[id];
  if (const std::optional<Id> x = take_factor(editor, node, scale)) return *x;
  if (node.op != Op::reshape && node.op != Op::permute && node.op != Op::broadcast) return id;
  return editor.with_operands(node, {unscaled(editor, node.operands[0], scale)});
}

// Without the repeats of whole matrices, which the stage makes by its indices.
Id unrepeated(Editor& editor, Id id) {
  const Node& node = editor[id];
  const Node& wide = keeps_matrices(editor, node) ? editor[node.operands[0]] : node;
  if (wide.op != Op::broadcast) return id;
  const Id x = wide.operands[0];
  if (with_matrix({}, editor[x]) != with_matrix({}, node)) return id;
  if (&wide == &node) return x;
  Sizes repeated = editor[x].shape;
  if (node.rank() < 3 || wide.rank() < 3) return id;
  const Size repeats = repeated.end()[-3] = wide.shape.end()[-3];
  Sizes shape = node.shape;
  if (repeated != wide.shape || editor[x].shape.end()[-3] != 1 || shape.end()[-3] % repeats != 0)
    return id;
  shape.end()[-3] = shape.end()[-3] / repeats;
  return editor.reshape(x, shape);
}

// Where each head has one query, a few that share their keys become the rows of one head. Those
// keys are then read once.
void stack_shared_heads(Editor& editor, std::vector<Id>& operands) {
  constexpr Index kMostRows = 4;
  const Sizes q = editor[operands[0]].shape;
  if (q.size() < 3 || !alike(q.end()[-2], 1)) return;
  const Size heads = q.end()[-3];
  const Size key_heads = editor[operands[1]].shape.end()[-3];
  if (!heads.is_constant() || !key_heads.is_constant() ||
      !alike(key_heads, editor[operands[2]].shape.end()[-3]))
    return;
  Index rows = kMostRows;
  while (heads.fixed() / key_heads.fixed() % rows != 0) --rows;
  for (int i = 0; i < length(operands); ++i) {
    Sizes shape = editor[operands[i]].shape;
    if (i == 1 || i == 2 || shape.size() < 3 || !alike(shape.end()[-3], heads)) continue;
    shape.end()[-3] = heads / rows;
    shape.end()[-2] = rows;
    operands[i] = editor.reshape(operands[i], shape);
  }
}

class Match {
 public:
  Match(Editor& editor, const Node& product) : editor_(editor), product_(product) {}

  std::optional<Id> fuse() && {
    const std::optional<Id> softmax = find_softmax();
    if (!softmax) return std::nullopt;
    softmax_ = &editor_[*softmax];
    const Id scores = softmax_->operands[0];
    if (!follow(scores) || !is_private()) return std::nullopt;
    const Node& first = editor_[root_];
    const Id q = unscaled(editor_, first.operands[0], scale_);
    const Id k = transposed(editor_, unscaled(editor_, first.operands[1], scale_));
    if (is_empty(editor_[q])) return std::nullopt;
    propose(product_);
    if (keeps_matrices(editor_, editor_[q]) && leading(editor_[q]) == leading(first))
      propose(editor_[editor_[q].operands[0]]);
    operands_ = {editor_.broadcast(regrouped(q, first), with_matrix(lead_, editor_[q])),
                 unrepeated(editor_, regrouped(k, first)),
                 unrepeated(editor_, regrouped(product_.operands[1], product_))};
    argument(scores, *softmax_);
    if (length(scoring_.maps) > kMostMaps) return std::nullopt;
    stack_shared_heads(editor_, operands_);
    editor_.note("the scores stay in the cache");
    const Id result = editor_.add({.op = Op::attend,
                                   .operands = std::move(operands_),
                                   .attributes = {.scale = {scale_}},
                                   .scoring = std::move(scoring_),
                                   .precision = first.precision});
    return editor_.reshape(result, product_.shape);
  }

 private:
  std::optional<Id> find_softmax() {
    Id id = product_.operands[0];
    if (editor_[id].rank() < 2 || editor_[product_.operands[1]].rank() < 2 || is_empty(product_) ||
        is_empty(editor_[id]) ||
        element_count(leading(editor_[id])) != element_count(leading(product_)))
      return std::nullopt;
    while (editor_.uses(id) == 1 && keeps_matrices(editor_, editor_[id]))
      id = editor_[id].operands[0];
    if (editor_.uses(id) != 1) return std::nullopt;
    if (const Node& choice = editor_[id]; choice.op == Op::where) {  // where(isnan(p), 0, p)
      const Node& test = editor_[choice.operands[0]];
      const Node& zero = editor_[choice.operands[1]];
      id = choice.operands[2];
      if (test.op != Op::not_equal || test.operands != std::vector{id, id} ||
          zero.op != Op::constant || zero.value != 0 || editor_.uses(id) != 3 ||
          editor_.uses(choice.operands[0]) != 1)
        return std::nullopt;
      scoring_.zeroed = Scoring::Zeroed::all;
    } else if (choice.op == Op::safe_softmax) {
      scoring_.zeroed = Scoring::Zeroed::fully_masked;
    }
    const Node& node = editor_[id];
    const bool is_softmax = node.op == Op::softmax || node.op == Op::safe_softmax;
    return is_softmax && node.attributes.axes == Shape{node.rank() - 1} ? std::optional(id)
                                                                        : std::nullopt;
  }

  bool has_all_scores(const Node& node) const {
    if (node.rank() < 2 || !node.is_float()) return false;
    for (const int back : {1, 2}) {
      const Size& own = node.shape.end()[-back];
      const Size& all = softmax_->shape.end()[-back];
      if (alike(own, 1) ? !alike(all, 1) : own != all) return false;
    }
    const Size own = element_count(leading(node));
    const Size all = element_count(leading(*softmax_));
    return (alike(all, 1) || !alike(own, 1)) && own == all;
  }

  // Counts a use of the node, and says whether it is made from the first product by maps.
  bool follow(Id id) {
    if (const auto seen = uses_.find(id); seen != uses_.end()) {
      if (seen->second > 0) ++seen->second;
      return seen->second > 0;
    }
    const Node& node = editor_[id];
    int& uses = uses_[id];
    if (length(uses_) > 8 * kMostMaps || !has_all_scores(node)) return false;
    if (node.op == Op::matmul && root_ < 0) {
      if (std::ranges::any_of(node.operands, [&](Id x) { return editor_[x].rank() < 2; }))
        return false;
      root_ = id;
      uses = 1;
    } else if (node.kind() == Kind::map || keeps_matrices(editor_, node)) {
      for (const Id operand : node.operands) uses = follow(operand) ? 1 : uses;
    }
    if (uses > 0) propose(node);
    return uses > 0;
  }

  bool is_private() const {
    return std::ranges::all_of(uses_, [&](const auto& entry) {
      return entry.second == 0 || entry.second == editor_.uses(entry.first);
    });
  }

  // The finest grouping of the leading axes needs no copy of any operand.
  void propose(const Node& node) {
    if (node.rank() - 2 > length(lead_)) lead_ = leading(node);
  }

  // An operand of `user`, with the chosen leading axes.
  Id regrouped(Id id, const Node& user) {
    id = editor_.with_rank(id, user.rank());
    const Node& node = editor_[id];
    if (leading(user) == lead_) return id;
    if (alike(element_count(leading(node)), 1))
      return editor_.reshape(id, with_matrix(Sizes(lead_.size(), 1), node));
    return editor_.reshape(editor_.broadcast(id, with_matrix(leading(user), node)),
                           with_matrix(lead_, node));
  }

  bool is_wide(const Node& node) const {
    return node.rank() >= 2 && !alike(node.shape.back(), 1) && !alike(node.shape.end()[-2], 1);
  }

  // Whether a mask is cheaper to work out in each block than to keep in memory: it comes by short
  // formulas from positions alone, or from a bool that is large.
  bool is_worth_repeating(Id id, int depth) const {
    constexpr Index kLargeMask = 1 << 22;
    const Node& node = editor_[id];
    if (!is_wide(node)) return true;
    if (node.op == Op::cast) {
      return editor_[node.operands[0]].dtype == Dtype::boolean &&
             element_count(node.shape) >= kLargeMask;
    }
    const bool is_cheap = (node.kind() == Kind::map && ir::info(node.op).cost <= 8) ||
                          node.op == Op::broadcast || adds_leading_axes(node);
    return is_cheap && depth > 0 && std::ranges::all_of(node.operands, [&](Id operand) {
             return is_worth_repeating(operand, depth - 1);
           });
  }

  bool adds_leading_axes(const Node& node) const {
    return keeps_matrices(editor_, node) && alike(element_count(leading(node)), 1);
  }

  // `user` is the latest node with all the scores on the way here.
  int argument(Id id, const Node& user) {
    constexpr int kDeepestRepeat = 6;
    if (id == root_) return Scoring::kScores;
    const std::pair key(id, &user);
    if (const auto known = arguments_.find(key); known != arguments_.end()) return known->second;
    const Node& node = editor_[id];
    const bool is_scores = uses_.contains(id) && uses_[id] > 0;
    const bool repeats = !is_scores && node.is_float() && is_wide(node) &&
                         length(scoring_.maps) < kMostMaps / 2 &&
                         is_worth_repeating(id, kDeepestRepeat);
    if (node.op == Op::broadcast || ((is_scores || repeats) && node.kind() != Kind::map))
      return argument(node.operands[0], is_scores ? editor_[node.operands[0]] : user);
    if (!is_scores && !repeats) {
      operands_.push_back(node.op == Op::constant ? id : regrouped(id, user));
      return arguments_[key] = length(operands_) - 1;
    }
    if (const std::optional<int> plain = is_scores ? without_scale(node) : std::nullopt)
      return *plain;
    Scoring::Map map{node.op};
    for (int i = 0; i < length(node.operands); ++i)
      map.arguments[i] = argument(node.operands[i], is_scores ? node : user);
    scoring_.maps.push_back(map);
    return arguments_[key] = ~(length(scoring_.maps) - 1);
  }

  // A factor on the first product goes into q, if all that follows sees it.
  std::optional<int> without_scale(const Node& node) {
    if (&node == scaling_) return Scoring::kScores;
    double scale = scale_;
    std::optional<Id> x = take_factor(editor_, node, scale);
    if (!x) return std::nullopt;
    while (uses_[*x] == 1 && editor_[*x].op == Op::reshape) x = editor_[*x].operands[0];
    if (x != root_ || uses_[root_] != 1) return std::nullopt;
    scale_ = scale;
    scaling_ = &node;
    return Scoring::kScores;
  }

  Editor& editor_;
  const Node& product_;
  const Node* softmax_ = nullptr;
  const Node* scaling_ = nullptr;
  Id root_ = -1;
  std::map<Id, int> uses_;  // By the maps on the scores. It is 0 for what is not made from them.
  Sizes lead_;
  double scale_ = 1;
  std::vector<Id> operands_;
  std::map<std::pair<Id, const Node*>, int> arguments_;
  Scoring scoring_;
};

}  // namespace

std::optional<Id> fuse_attention(Editor& editor, const Node& node) {
  return node.op == Op::matmul ? Match(editor, node).fuse() : std::nullopt;
}

}  // namespace tailfuse::rewrite
