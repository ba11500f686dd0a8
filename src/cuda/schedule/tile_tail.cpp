#include "cuda/schedule/tile_tail.h"

#include <numeric>

#include "cuda/schedule/storage.h"

namespace tailfuse::cuda {
namespace {

class Fuser {
 public:
  Fuser(const Progress& progress, Id seed, const Layout& layout)
      : progress_(progress), graph_(progress.plan.graph), axes_(graph_[seed]) {
    tail_.held[seed] = {.layout = layout, .domain = graph_[seed].shape};
    tail_.stage = grow(progress, seed, [&](Id id) { return accept(id); });
  }

  TileTail finish() && {
    for (Step& step : tail_.stage.steps) {
      if (!computes(step)) continue;
      const Held& held = tail_.held.at(step.node);
      step.open = held.open;
      step.stored = step.stored || step.open;
      estimate(step, held);
      if (!step.stored) continue;
      const Axes counts = tile_counts(held.layout);
      if (!step.open) plan_store(step.node);
      Axes& tiles = tail_.tiles;
      tiles = {counts.n, 1, std::max(tiles.d, counts.d), std::max(tiles.h, counts.h),
               std::max(tiles.w, counts.w)};
    }
    return std::move(tail_);
  }

 private:
  bool accept(Id id) {
    const Node& node = graph_[id];
    if (!node.is_float()) return false;
    const std::optional<Held> held = node.kind() == Kind::map      ? map(node)
                                     : node.kind() == Kind::window ? window(node)
                                     : node.kind() == Kind::reduce ? reduce(node)
                                                                   : std::nullopt;
    if (!held || (!held->open && !is_addressable(id))) return false;
    tail_.held[id] = *held;
    return true;
  }

  bool is_addressable(Id id) const {
    return axes_.view(graph_[id].shape, broadcast_strides(progress_.plan, id)).has_value();
  }

  const Held* find(Id id) const {
    const auto found = tail_.held.find(id);
    return found == tail_.held.end() ? nullptr : &found->second;
  }

  // The first operand, if the registers hold every element of it.
  const Held* whole_operand(const Node& node) const {
    const Held* held = find(node.operands[0]);
    return held != nullptr && !held->open && graph_[node.operands[0]].shape == held->domain
               ? held
               : nullptr;
  }

  std::optional<Held> map(const Node& node) const {
    const auto is_constant = [&](Id id) { return graph_[id].op == Op::constant; };
    if (const Held* first = find(node.operands[0]);
        first != nullptr && first->open &&
        std::all_of(node.operands.begin() + 1, node.operands.end(), is_constant))
      return *first;
    std::optional<Held> result;
    bool loads_rows = false;
    for (const Id operand : node.operands) {
      if (is_constant(operand)) continue;
      const Held* held = find(operand);
      if (held == nullptr) {
        if (!is_addressable(operand)) return std::nullopt;
        loads_rows = loads_rows || graph_[operand].shape.back() > 1;
        continue;
      }
      if (held->open || (result && result->layout != held->layout)) return std::nullopt;
      const int span = result ? std::gcd(result->span, held->span) : held->span;
      result = *held;
      result->span = span;
    }
    Shape shape = node.shape;
    if (shape.back() == 1) shape.back() = result.value().domain.back();
    if (shape != result.value().domain) return std::nullopt;
    if (loads_rows) result->span = 1;
    return result;
  }

  std::optional<Held> window(const Node& node) const {
    const Held* from = whole_operand(node);
    if (from == nullptr || ir::is_adaptive(node.op) || node.op == Op::span_sum) return std::nullopt;
    const std::vector<Sliding> sliding = ir::sliding_axes(graph_, node);
    for (int axis = 0; axis < node.rank(); ++axis) {
      const Sliding& s = sliding[axis];
      const bool tiles_evenly = axis >= node.rank() - axes_.spatial() && s.kernel == s.stride &&
                                s.padding == 0 && s.dilation == 1 && s.output == s.input / s.kernel;
      if (!tiles_evenly && !s.is_identity()) return std::nullopt;
    }
    const auto [d, h, w] = slides(graph_, node, axes_.spatial());
    Layout to = from->layout;
    if (to.depth % d.kernel != 0 || to.rows % h.kernel != 0 || to.wrap.pitch % w.kernel != 0)
      return std::nullopt;
    to.wrap.pitch /= static_cast<int>(w.kernel);
    to.depth /= static_cast<int>(d.kernel);
    to.rows /= static_cast<int>(h.kernel);
    if (to.run % w.kernel == 0) {
      to.run /= static_cast<int>(w.kernel);
    } else if (w.kernel % to.run == 0 && 4 % (w.kernel / to.run * to.copies) == 0) {
      to.copies *= static_cast<int>(w.kernel / to.run);
      to.run = 1;
    } else {
      return std::nullopt;
    }
    to.extent = axes_.extents(node.shape);
    return Held{.layout = to, .domain = node.shape};
  }

  std::optional<Held> reduce(const Node& node) const {
    const Held* from = whole_operand(node);
    if (from == nullptr || from->layout.wraps()) return std::nullopt;
    Held result = *from;
    const Layout& layout = from->layout;
    const int last = node.rank() - 1;
    bool only_rows = true;
    bool whole_tiles = true;
    for (int axis = 0; axis <= last; ++axis) {
      const bool reduced = node.shape[axis] != from->domain[axis];
      if (axis < last && reduced) only_rows = false;
      if (axis > last - axes_.spatial() && node.shape[axis] > 1) whole_tiles = false;
    }
    const Index groups = node.attributes.groups;
    const Index group = layout.extent.w / groups;
    if (only_rows && groups == 1 && whole_row(node, layout)) {
      result.span = layout.slots();
    } else if (only_rows && groups > 1 && last == 1 && group % layout.group_columns() == 0 &&
               layout.columns() % group == 0) {
      result.span = static_cast<int>(group / layout.group_columns() * layout.run);
    } else if (whole_tiles) {
      result.open = true;
    } else {
      return std::nullopt;
    }
    if (node.operands.size() > 1) {
      const Held* centre = find(node.operands[1]);
      if (centre == nullptr || centre->open != result.open || centre->layout != layout ||
          (centre->open && graph_[node.operands[1]].kind() != Kind::reduce))
        return std::nullopt;
    }
    return result;
  }

  static bool whole_row(const Node& node, const Layout& layout) {
    return node.shape.back() == 1 && layout.columns() >= layout.extent.w;
  }

  static double bytes_in(const Node& node) {
    return static_cast<double>(element_count(node.shape) * about(node.dtype).bytes);
  }

  void estimate(const Step& step, const Held& held) {
    const Node& node = graph_[step.node];
    const auto values = [](const Held& each) {
      return 2.0 * each.layout.depth * each.layout.rows * each.layout.slots() / each.span;
    };
    if (held.open && node.kind() == Kind::map) return;
    const bool reduces = node.kind() == Kind::reduce || node.kind() == Kind::window;
    const double cost = ir::rounds_to_16_bits(node.op) ? 1 : ir::info(node.op).cost;
    tail_.instructions += values(reduces ? tail_.held.at(node.operands[0]) : held) * cost;
    if (!step.stored) return;
    const double bytes = bytes_in(node);
    tail_.instructions += step.open ? 0 : (held.layout.wraps() ? 4 : 2) * values(held);
    for (const Id user : progress_.agenda.users(step.node)) {
      if (find(user) == nullptr) tail_.deferred_bytes += bytes;
    }
  }

  // A value that has no strides yet is taken to be row-major, which needs the most staging.
  void plan_store(Id id) {
    constexpr double kRunEnds = 100;  // Instructions.
    const Layout& layout = tail_.held.at(id).layout;
    View view = axes_.view(graph_[id].shape, broadcast_strides(progress_.plan, id)).value();
    view.format = format_of(progress_.plan, id);
    const int sector = view.sector();
    const Index width = view.extent.w;
    const int columns = layout.columns();
    const int run =
        std::max(layout.joins_rows(sector) ? static_cast<int>(layout.rows * width) : 0, columns);
    const bool ragged = view.stride.w == 1 && (!view.has_rows_apart(sector) || layout.wraps());
    if (width > 1)
      tail_.staging_bytes = std::max(tail_.staging_bytes, 8 * staged_pitch(run, sector) * 4);
    if (ragged && !layout.wraps())
      tail_.instructions += kRunEnds * layout.depth * (layout.joins_rows(sector) ? 1 : layout.rows);
    const double waste = ragged ? 2.0 * sector / (layout.wraps() ? kWarp : run) : 0;
    tail_.stored_bytes += bytes_in(graph_[id]) * (1 + waste);
  }

  const Progress& progress_;
  const ir::Graph& graph_;
  TileAxes axes_;
  TileTail tail_;
};

}  // namespace

TileTail fuse_tail(const Progress& progress, Id seed, const Layout& layout) {
  return Fuser(progress, seed, layout).finish();
}

Axes tile_counts(const Layout& layout) {
  const Axes& extent = layout.extent;
  if (const Wrap& wrap = layout.wrap; layout.wraps())
    return {1, 1, 1, 1,
            ceil_div(extent.n * wrap.planes * wrap.rows * wrap.pitch, layout.columns())};
  return {extent.n, 1, ceil_div(extent.d, layout.depth), ceil_div(extent.h, layout.rows),
          ceil_div(extent.w, layout.columns())};
}

}  // namespace tailfuse::cuda
