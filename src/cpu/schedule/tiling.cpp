#include "cpu/schedule/passes.h"

#include <functional>
#include <numeric>

#include "cpu/cost/model.h"

namespace tailfuse::cpu {
namespace {

// Tiles start where the method's grid does, unless they have to start where windows do.
Index lead_along(const Stage& stage, int axis) {
  if (stage.grid(axis).lead == 0) return 0;
  const bool slides = std::ranges::any_of(stage.steps, [&](const Step& step) {
    return step.action == Action::window && !step.sliding[axis].is_identity();
  });
  return slides ? 0 : stage.grid(axis).lead;
}

// The least tile extent on each axis. Larger extents are multiples of it, or the whole axis.
Axes granules(const ir::Graph& graph, const Stage& stage) {
  Axes granule(stage.domain.size(), 1);
  granule[stage.lane_axis] = kCell;
  for (const Step& step : stage.steps) {
    const Node& node = graph[step.node];
    for (int axis = 0; axis < stage.rank(); ++axis) {
      const Index whole = stage.domain[axis];
      const auto divisible_by = [&](Index factor) {
        const Index missing = factor / std::gcd(granule[axis], factor);
        granule[axis] = missing > whole / granule[axis] ? std::max(whole, granule[axis])
                                                        : granule[axis] * missing;
      };
      if (granule[axis] >= whole) continue;
      if (step.action == Action::contract && step.sliding[axis].mode == Sliding::Mode::transposed) {
        divisible_by(step.sliding[axis].stride);  // Every tile holds every phase.
      }
      if (step.action == Action::contract) divisible_by(stage.grid(axis).span);
      if (step.action == Action::rotate && axis == stage.lane_axis)
        divisible_by(graph[node.operands[1]].shape[axis]);
      if (step.action == Action::window) divisible_by(step.scale[axis]);
      if (step.action == Action::reduce && axis == 1 && node.attributes.groups > 1) {
        divisible_by(whole / node.attributes.groups);
      }
      const bool collapses =
          (step.action == Action::window || (step.action == Action::reduce && !step.open)) &&
          node.shape[axis] == 1;
      if (collapses) granule[axis] = whole;
    }
  }
  return granule;
}

void cut_axis(int axis, Index extent, Stage& stage) {
  const bool is_cut = extent < stage.domain[axis];
  const Index lead = is_cut ? lead_along(stage, axis) : 0;
  stage.tile[axis] = extent;
  Index& count = stage.tile_counts[axis] = 1;
  for (Step& step : stage.steps) {
    step.share[axis] = is_cut ? std::max<Index>(1, extent / step.scale[axis]) : step.domain[axis];
    step.lead[axis] = step.domain[axis] == stage.domain[axis] ? lead : 0;
    if (is_cut && step.stored) count = std::max(count, owner_count(step, axis));
  }
}

void apply_tile(const Axes& tile, Stage& stage) {
  stage.tile = stage.tile_counts = stage.task = Axes(tile.size(), 1);
  for (Step& step : stage.steps) step.share = step.lead = stage.task;
  for (int axis = 0; axis < stage.rank(); ++axis) cut_axis(axis, tile[axis], stage);
}

void follow(const Estimate& estimate, Stage& stage) {
  stage.cycles = estimate.cycles;
  std::copy_n(estimate.task.begin(), stage.rank(), stage.task.begin());
  if (stage.contraction) stage.contraction->loops = estimate.loops;
}

class Search {
 public:
  Search(const Schedule& plan, const Machine& machine, Stage& stage)
      : stage_(stage),
        model_(plan, stage, machine),
        threads_(machine.threads),
        granule_(granules(plan.graph, stage)) {
    apply_tile(stage.domain, stage);
    seen_.reserve(48);
    for (int axis = 0; axis < stage.rank(); ++axis) {
      const Index whole = stage.domain[axis];
      const Index covered = whole + lead_along(stage, axis);
      // About twice the last each time, and evened out so that the last tile is not a sliver.
      Index* const extents = extents_[axis].data();
      Index& count = counts_[axis];
      for (Index wanted = granule_[axis]; count == 0 || extents[count - 1] < whole; wanted *= 2) {
        const Index even =
            std::min(round_up(ceil_div(covered, ceil_div(covered, wanted)), granule_[axis]), whole);
        if (count == 0 || extents[count - 1] != even) extents[count++] = even;
      }
    }
  }

  // With a hint, a stage that is too short to pay for more takes the best tile near that.
  void run(const Axes& hint) {
    Candidate best;
    if (!hint.empty()) best = climb(nearest(hint), false);
    if (best.cycles > kCyclesWorthSearching) {
      const Candidate found = climb(grow(), true);
      if (found.cycles < best.cycles || best.choice.empty()) best = found;
    }
    cost(best.choice);
    if (threads_ >= kManyThreads) fill_last_round();
  }

 private:
  static constexpr int kPatience = 4;
  static constexpr int kManyThreads = 4;

  struct Candidate {
    Axes choice{};  // An index into each axis's extents.
    double cycles = INFINITY;
  };

  // From the least tile, by the best doubling each time even where that is a loss.
  Candidate grow() {
    Axes choice(stage_.rank(), 0);
    Candidate best{choice, cost(choice)};
    for (int losses = 0; losses < kPatience;) {
      const Candidate next = best_neighbour(choice, false, false);
      if (next.choice.empty()) break;
      choice = next.choice;
      losses = next.cycles < best.cycles ? 0 : losses + 1;
      if (losses == 0) best = next;
    }
    return best;
  }

  // With `trades`, a step may double one axis and halve another.
  Candidate climb(Candidate best, bool trades) {
    for (Candidate next; (next = best_neighbour(best.choice, true, trades)).cycles < best.cycles;)
      best = next;
    return best;
  }

  // With as many tiles along each axis.
  Candidate nearest(const Axes& counts) {
    Axes choice = counts;
    for (int axis = 0; axis < stage_.rank(); ++axis) {
      const auto all = std::span(extents_[axis]).first(counts_[axis]);
      const Index wanted = ceil_div(stage_.domain[axis], counts[axis]);
      choice[axis] = std::ranges::lower_bound(all, wanted) - all.begin();
    }
    return {choice, known_cost(choice)};
  }

  // Unlike `cost`, it may leave the stage with another tile.
  double known_cost(const Axes& choice) {
    std::uint64_t key = 0;
    for (const Index index : choice) key = key << 8 | index;
    const auto found = std::ranges::find_if(seen_, [&](auto each) { return each.first == key; });
    return (found != seen_.end() ? *found : seen_.emplace_back(key, cost(choice))).second;
  }

  double cost(const Axes& choice) {
    Axes tile = choice;
    for (int axis = 0; axis < length(choice); ++axis) tile[axis] = extents_[axis][choice[axis]];
    return cost_of(tile);
  }

  // Doubling seldom makes as many tasks as there are threads. So this cuts one axis into as many
  // tiles as fill a whole number of rounds, also with half as many lanes.
  void fill_last_round() {
    const Index tasks = stage_.task_count();
    if (tasks > Index{4} * threads_) return;
    const Axes found = stage_.tile;
    Axes best = found;
    double least = stage_.cycles;
    const auto cut = [&](Index axis, Index count) {
      const Index whole = stage_.domain[axis];
      return std::min(round_up(ceil_div(whole, std::max<Index>(count, 1)), granule_[axis]), whole);
    };
    const int lane = stage_.lane_axis;
    for (const Index lanes :
         {found[lane], cut(lane, 2 * ceil_div(stage_.domain[lane], found[lane]))}) {
      for (int axis = 0; axis < stage_.rank(); ++axis) {
        Axes tile = found;
        tile[lane] = lanes;
        Index others = 1;
        for (int a = 0; a < stage_.rank(); ++a)
          others *= a == axis ? 1 : ceil_div(stage_.domain[a], tile[a]);
        for (const Index rounds : {tasks / threads_, tasks / threads_ + 1}) {
          tile[axis] = cut(axis, rounds * threads_ / others);
          if (const double cycles = cost_of(tile); cycles < least) {
            least = cycles;
            best = tile;
          }
        }
      }
    }
    cost_of(best);
  }

  double cost_of(const Axes& tile) {
    for (int axis = 0; axis < stage_.rank(); ++axis) {
      if (tile[axis] != stage_.tile[axis]) cut_axis(axis, tile[axis], stage_);
    }
    follow(model_.estimate(stage_), stage_);
    return stage_.cycles;
  }

  Candidate best_neighbour(const Axes& from, bool may_shrink, bool trades) {
    constexpr int kNone = -1;
    Candidate best;
    for (int up = length(from) - 1; up >= kNone; --up) {
      if (up != kNone && from[up] + 1 == counts_[up]) continue;
      for (int down = kNone; down < (may_shrink ? length(from) : 0); ++down) {
        if (down == up || (down != kNone && from[down] == 0)) continue;
        if (!trades && up != kNone && down != kNone) continue;
        Axes choice = from;
        if (up != kNone) ++choice[up];
        if (down != kNone) --choice[down];
        if (const double cycles = known_cost(choice); cycles < best.cycles) best = {choice, cycles};
      }
    }
    return best;
  }

  Stage& stage_;
  CostModel model_;
  int threads_;
  Axes granule_;
  static_assert(kMaxElements <= Index{1} << 48);
  std::array<std::array<Index, 52>, kMaxRank> extents_;  // Ascending.
  Extents counts_{};                                     // Of those.
  std::vector<std::pair<std::uint64_t, double>> seen_;  // Choices, a byte for each axis, and costs.
};

// Those of another method, or else of the stage before.
Axes hinted_counts(const Schedule& plan, const Stage& stage) {
  if (!stage.tile_counts.empty()) return stage.tile_counts;
  const auto before =
      std::find_if_not(plan.stages.rbegin(), plan.stages.rend(), std::mem_fn(&Stage::is_routine));
  const bool has_like = before != plan.stages.rend() && before->rank() == stage.rank();
  return has_like ? before->tile_counts : Axes(stage.domain.size(), 1);
}

}  // namespace

Axes matrix_box(const Axes& domain, Index rows, Index columns) {
  Axes box = domain;
  box.back() = std::min(columns, domain.back());
  for (int axis = length(box) - 2; axis >= 0; --axis) {
    box[axis] = ceil_div(domain[axis], ceil_div(domain[axis], std::max<Index>(rows, 1)));
    rows = box[axis] < domain[axis] ? 1 : rows / box[axis];
  }
  return box;
}

void guess_tile(const Schedule& plan, const Machine& machine, Stage& stage) {
  Axes tile = hinted_counts(plan, stage);
  for (int axis = 0; axis < stage.rank(); ++axis)
    tile[axis] = ceil_div(stage.domain[axis], tile[axis]);
  force_tile(plan, machine, tile, stage);
}

void choose_tile(const Schedule& plan, const Machine& machine, Stage& stage) {
  if (!stage.has_blocks()) {
    const Axes hint = plan.policy.hurries ? hinted_counts(plan, stage) : Axes();
    return Search(plan, machine, stage).run(hint);
  }

  // Small, square tiles leave a free choice of block.
  constexpr Index kTileFloats = 16384;
  const Index columns = std::clamp<Index>(stage.domain.back() / machine.threads, kCell, 256);
  set_tile(plan.graph, matrix_box(stage.domain, 1, columns), stage);
  force_tile(plan, machine,
             matrix_box(stage.domain, kTileFloats / stage.tile.back(), stage.tile.back()), stage);
}

void tile_for_threads(const Schedule& plan, const Machine& machine, Stage& stage) {
  const bool bears_on_rounding = (stage.contraction && stage.method().rounds_by_tile) ||
                                 std::ranges::any_of(stage.steps, &Step::open);
  if (machine.threads != machine.cores && !bears_on_rounding) choose_tile(plan, machine, stage);
}

void force_tile(const Schedule& plan, const Machine& machine, const Axes& tile, Stage& stage) {
  set_tile(plan.graph, tile, stage);
  follow(CostModel(plan, stage, machine).estimate(stage), stage);
}

void set_tile(const ir::Graph& graph, const Axes& tile, Stage& stage) {
  Axes valid = granules(graph, stage);
  for (int axis = 0; axis < stage.rank(); ++axis) {
    valid[axis] = std::min(round_up(tile[axis], valid[axis]), stage.domain[axis]);
  }
  apply_tile(valid, stage);
}

}  // namespace tailfuse::cpu
