#include "plan/plan.h"

#include <map>
#include <numeric>
#include <utility>

#include "base/axes.h"

namespace tailfuse::plan {
namespace {

std::optional<Placement> through_view(const Node& view, const Shape& base_shape, Placement at) {
  const Axes base = at.strides;
  if (view.op == Op::reshape) {
    std::optional<Shape> strides = reshaped_strides(base_shape, at.strides, view.shape);
    if (!strides) return std::nullopt;
    at.strides = std::move(*strides);
  }
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.op == Op::permute) at.strides[axis] = base[view.attributes.axes[axis]];
    if (view.op == Op::broadcast && base_shape[axis] == 1) at.strides[axis] = 0;
    if (view.op != Op::slice) continue;
    at.offset += view.attributes.start[axis] * base[axis];
    if (view.shape[axis] > 1) at.strides[axis] *= view.attributes.stride[axis];
  }
  return at;
}

// The strides that the view's operand needs for the view to have `strides`.
std::optional<Shape> strides_behind(const ir::Graph& graph, const Node& view,
                                    const Shape& strides) {
  if (view.op == Op::reshape)
    return reshaped_strides(view.shape, strides, graph[view.operands[0]].shape);
  if (view.op != Op::permute) return std::nullopt;
  Shape base = strides;
  for (int axis = 0; axis < view.rank(); ++axis) base[view.attributes.axes[axis]] = strides[axis];
  return base;
}

// Where a value of `shape` lies, if its reshape that only splits axis 1 lies at `at`.
Placement with_merged_channels(const Shape& shape, const Shape& split, Placement at) {
  const auto others = length(shape) - 2;
  const Shape parts(split.begin() + 1, split.end() - others);
  Shape index(parts.size());
  do {
    at.channel_offsets.push_back(
        std::inner_product(index.begin(), index.end(), at.strides.begin() + 1, Index{0}));
  } while (advance(index, parts));
  at.strides.erase(at.strides.begin() + 2, at.strides.end() - others);
  return at;
}

bool same_place(const Shape& shape, const Placement& a, const Placement& b) {
  if (a.buffer != b.buffer || a.offset != b.offset) return false;
  for (int axis = 0; axis < length(shape); ++axis) {
    if (shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

class Boundary {
 public:
  Boundary(ir::Graph& graph, const std::vector<Shape>& strides, Layouts layouts)
      : old_(graph),
        strides_(strides),
        uses_(graph.size()),
        channels_last_(graph.size()),
        homes_(graph.size()),
        moved_(graph.size()) {
    for (Id id = 0; id < graph.size(); ++id) {
      for (const Id operand : graph[id].operands) ++uses_[operand];
    }
    for (const Id output : graph.outputs()) ++uses_[output];
    for (Id id = 0; layouts == Layouts::channels_last && id < graph.size(); ++id)
      channels_last_[id] = follows_convolution(id);
  }

  Plan place() && {
    const int sources = length(old_.sources());
    plan_.placements.reserve(old_.size());
    plan_.first_workspace = sources + length(old_.outputs());
    for (int i = 0; i < sources; ++i) homes_[old_.sources()[i]] = {i, strides_[i]};
    for (int i = 0; i < length(old_.outputs()); ++i)
      claim(old_.outputs()[i], {sources + i, strides_[sources + i]});
    // Backwards, so that the widest of several joins of the same values comes first.
    for (Id id = old_.size() - 1; id >= 0; --id) {
      if (old_[id].kind() == Kind::join) place_join(id);
      if ((is_shuffle(id) || merges_heads(id)) && homes_[old_.view_root(id)].buffer < 0)
        claim(id, new_workspace(id));
      if (old_[id].op == Op::interpolate) turn_while_small(id);
    }
    for (Id id = 0; id < old_.size(); ++id) moved_[id] = copy_node(id);
    for (int i = 0; i < length(old_.outputs()); ++i)
      plan_.graph.add_output(
          deliver(moved_[old_.outputs()[i]], {sources + i, strides_[sources + i]}));
    return std::move(plan_);
  }

 private:
  bool follows_convolution(Id id) const {
    const Node& node = old_[id];
    if (node.op == Op::conv || node.op == Op::conv_transpose || node.op == Op::max_pool_gradient)
      return true;
    // Tokens that become a picture keep their features innermost.
    if (node.op == Op::permute && node.rank() > 3 && node.attributes.axes[1] == node.rank() - 1)
      return !channels_last_[node.operands[0]] && old_[node.operands[0]].kind() != Kind::source &&
             old_[node.operands[0]].kind() != Kind::view;
    if (node.kind() == Kind::view && node.op != Op::slice) return is_shuffle(id);
    if (node.kind() == Kind::routine && node.op != Op::interpolate && node.op != Op::cast)
      return false;
    return node.kind() != Kind::contraction &&
           std::ranges::any_of(node.operands, [&](Id operand) { return channels_last_[operand]; });
  }

  // Whether the node ends a reshape, a permute and a reshape that move some of the channels of a
  // computed value, as a pixel shuffle does, and is all that reads that value.
  bool is_shuffle(Id id) const {
    const Node* split = nullptr;
    const int rank = old_[id].rank();
    for (const Op op : {Op::reshape, Op::permute, Op::reshape}) {
      split = &old_[id];
      if (split->op != op || uses_[split->operands[0]] != 1) return false;
      id = split->operands[0];
    }
    const Node& root = old_[id];
    return channels_last_[id] && (root.kind() == Kind::map || root.kind() == Kind::contraction) &&
           rank == root.rank() && split->rank() > rank && split->shape[0] == root.shape[0] &&
           std::equal(root.shape.rbegin(), root.shape.rend() - 2, split->shape.rbegin());
  }

  // Whether the node reshapes a permute of attention's result, which nothing else reads.
  bool merges_heads(Id id) const {
    if (old_[id].op != Op::reshape || old_[old_[id].operands[0]].op != Op::permute) return false;
    for (; old_[id].op == Op::reshape || old_[id].op == Op::permute; id = old_[id].operands[0]) {
      if (uses_[old_[id].operands[0]] != 1) return false;
    }
    return old_[id].op == Op::attend || old_[id].op == Op::matmul;
  }

  Shape preferred_strides(Id id) const {
    return dense_strides(old_[id].shape, channels_last_[id] ? 1 : -1);
  }

  Placement new_workspace(Id id) {
    plan_.workspaces.push_back(
        {.floats = floats_for(element_count(old_[id].shape), old_[id].dtype)});
    return {plan_.first_workspace + length(plan_.workspaces) - 1, preferred_strides(id)};
  }

  // Lets the op behind `id` write straight to that place, if it has no other.
  void claim(Id id, Placement place) {
    const Id root = old_.view_root(id);
    if (homes_[root].buffer >= 0) return;
    std::map<Id, Placement> chain;
    bool shuffles = false;
    for (; id != root; id = old_[id].operands[0]) {
      chain[id] = place;
      shuffles = shuffles || is_shuffle(id);
      if (const auto strides = strides_behind(old_, old_[id], place.strides)) {
        place.strides = *strides;
      } else if (shuffles && old_[id].operands[0] == root) {
        place = with_merged_channels(old_[root].shape, old_[id].shape, std::move(place));
      } else {
        return;
      }
    }
    homes_[root] = std::move(place);
    for (auto& [view, home] : chain) homes_[view] = std::move(home);
  }

  // An enlarged picture that has to end up row-major becomes so in the pass before its last.
  void turn_while_small(Id id) {
    const Id before = old_[id].operands[0];
    const Shape& strides = homes_[id].strides;
    if (!strides.empty() && strides.back() == 1 && old_[before].op == Op::interpolate &&
        homes_[before].buffer < 0 &&
        element_count(old_[before].shape) < element_count(old_[id].shape))
      homes_[before].strides = dense_strides(old_[before].shape);
  }

  // Where each operand belongs, if the join lies at `place`.
  std::vector<Placement> parts(const Node& join, Placement place) const {
    const Index axis = join.attributes.axes[0];
    std::vector<Placement> found;
    for (const Id operand : join.operands) {
      found.push_back(place);
      place.offset += old_[operand].shape[axis] * place.strides[axis];
    }
    return found;
  }

  bool holds_in_order(const Node& join, const Placement& place) const {
    if (place.buffer < 0) return false;
    const std::vector<Placement> wanted = parts(join, place);
    for (int i = 0; i < length(wanted); ++i) {
      if (!same_place(old_[join.operands[i]].shape, homes_[join.operands[i]], wanted[i]))
        return false;
    }
    return true;
  }

  void place_join(Id id) {
    const Node& join = old_[id];
    if (homes_[id].buffer < 0) {
      const Placement& first = homes_[join.operands[0]];
      homes_[id] = holds_in_order(join, first) ? first : new_workspace(id);
    }
    const std::vector<Placement> wanted = parts(join, homes_[id]);
    for (int i = 0; i < length(wanted); ++i) claim(join.operands[i], wanted[i]);
  }

  Id placed(Id id, Placement placement) {
    if (plan_.graph[id].kind() == Kind::contraction) plan_.last_contraction = id;
    plan_.placements.push_back(std::move(placement));
    return id;
  }

  Id add(Node node, Placement placement) {
    return placed(plan_.graph.add(std::move(node)), std::move(placement));
  }

  Id add_copy(Id id, Placement placement) {
    const Id origin = plan_.graph[id].origin;
    if (plan_.graph[id].rank() == 0) {  // A stage needs an axis.
      Node view{.op = Op::reshape, .operands = {id}, .attributes = {.shape = {1}}, .shape = {1}};
      Placement place = through_view(view, {}, plan_.placements[id]).value();
      id = add(std::move(view), std::move(place));
      placement.strides = {1};
    }
    return add({.op = ir::conversion_to(plan_.graph[id].dtype), .operands = {id}, .origin = origin},
               std::move(placement));
  }

  // The node if it lies at that place, and otherwise a copy that does.
  Id deliver(Id id, const Placement& place) {
    return same_place(plan_.graph[id].shape, plan_.placements[id], place) ? id
                                                                          : add_copy(id, place);
  }

  Id add_view(Id id) {
    const Id operand = old_[id].operands[0];
    old_.renumber_operands(id, moved_);
    const Node& view = old_[id];
    const Shape& base_shape = plan_.graph[view.operands[0]].shape;
    Placement& base = plan_.placements[view.operands[0]];
    const bool suits = view.op == Op::slice || (view.op == Op::permute && view.rank() > 2 &&
                                                view.attributes.axes.back() == 1);
    if (base.strides.empty())
      base.strides = suits ? preferred_strides(operand) : dense_strides(base_shape);
    if (auto place = through_view(view, base_shape, base))
      return placed(plan_.graph.add_from(old_, id), std::move(*place));
    Node of_copy = view;
    of_copy.operands[0] = add_copy(view.operands[0], {-1, dense_strides(base_shape)});
    return add(std::move(of_copy), {-1, dense_strides(view.shape)});
  }

  Id copy_node(Id id) {
    const Kind kind = old_[id].kind();
    if (kind == Kind::view && homes_[id].buffer < 0) return add_view(id);
    if (kind != Kind::join && kind != Kind::view) {
      old_.renumber_operands(id, moved_);
      return placed(plan_.graph.add_from(old_, id), std::move(homes_[id]));
    }
    Node node = old_[id];
    for (Id& operand : node.operands) operand = moved_[operand];
    if (node.kind() == Kind::join) {
      const std::vector<Placement> wanted = parts(old_[id], homes_[id]);
      for (int i = 0; i < length(wanted); ++i)
        node.operands[i] = deliver(node.operands[i], wanted[i]);
    }
    return add(std::move(node), homes_[id]);
  }

  ir::Graph& old_;  // It gives its nodes to the plan.
  const std::vector<Shape>& strides_;
  std::vector<int> uses_;
  std::vector<bool> channels_last_;
  std::vector<Placement> homes_;
  std::vector<Id> moved_;
  Plan plan_;
};

}  // namespace

Plan place_boundary(ir::Graph graph, const std::vector<Shape>& strides, Layouts layouts) {
  return Boundary(graph, strides, layouts).place();
}

Shape strides_for(const Plan& plan, Id id, int innermost, bool waits) {
  if (!plan.placements[id].strides.empty()) return plan.placements[id].strides;
  const Shape& shape = plan.graph[id].shape;
  if (waits && id >= plan.last_contraction) {
    // It waits for statistics. With an output's strides, it may be finished in that output.
    for (const Id output : plan.graph.outputs()) {
      const Id root = plan.graph.view_root(output);
      if (plan.graph[root].shape != shape) continue;
      // The same order of axes, without any gaps that the caller's buffer has.
      const Shape& like = plan.placements[root].strides;
      Shape order(shape.size());
      for (int axis = 0; axis < length(shape); ++axis) order[axis] = length(shape) - 1 - axis;
      std::ranges::stable_sort(order, {}, [&](Index axis) { return like[axis]; });
      Shape strides = like;
      Index stride = 1;
      for (const Index axis : order) {
        if (shape[axis] > 1) strides[axis] = std::exchange(stride, stride * shape[axis]);
      }
      return strides;
    }
  }
  return dense_strides(shape, innermost);
}

}  // namespace tailfuse::plan
