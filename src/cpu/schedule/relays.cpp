// Finds the runs of stages through which a thread can carry its rows, where that pays.
#include "budget/paths.h"
#include "cpu/schedule/passes.h"
#include "cpu/schedule/timetable.h"

#include <numeric>
#include <set>
#include <utility>

namespace tailfuse::cpu {
namespace {

constexpr int kLongestRelay = 8;
constexpr double kCyclesToFindOut = 5e4;

// Values that share memory: one that is stored, or a join and its operands.
struct Home {
  std::vector<Id> values{};
  int first_stage = -1;
  int last_stage = -1;
  int last_writer = -1;
  int first_reader = -1;
  bool may_be_carried = true;
  bool is_gauged = false;
};

// So that they can be in one relay with it, gathers move down to their first reader.
void sink_gathers(Schedule& plan) {
  std::vector<Stage>& stages = plan.stages;
  for (int s = length(stages) - 1; s >= 0; --s) {
    const auto stage = stages.begin() + s;
    if (stage->steps.size() > 1 || stage->steps[0].action != Action::gather) continue;
    const Id result = stage->steps[0].node;
    if (plan.placements[result].buffer >= 0) continue;
    const auto reader = std::find_if(stage + 1, stages.end(), [&](const Stage& later) {
      return std::ranges::count(traffic_of(plan.graph, later).reads, result,
                                [&](Id id) { return plan.graph.view_root(id); }) > 0;
    });
    std::rotate(stage, stage + 1, reader);
  }
}

// The values whose sizes the error budget may read.
std::set<Id> gauged_values(const Schedule& plan) {
  std::vector<Id> origins;
  std::set<Id> gauged;
  for (const Stage& stage : plan.stages) {
    const Node& node = plan.graph[stage.steps[0].node];
    if (!stage.contraction || (!stage.is_fast() && node.folding.growth == 0)) continue;
    origins.push_back(stage.steps[0].node);
    if (node.folding.growth > 0) gauged.insert(node.operands[0]);
  }
  if (origins.empty()) return {};
  for (const budget::Gauge gauge :
       budget::find_paths(plan.graph, origins, plan.graph.outputs()).gauges)
    gauged.insert(gauge.node);
  return gauged;
}

class RelayFinder {
 public:
  RelayFinder(Schedule& plan, bool forced)
      : plan_(plan),
        graph_(plan.graph),
        forced_(forced),
        machine_(plan.machine.with_all_cores()),
        by_rows_(plan.stages.size()) {}

  // From the last stage backwards, it finds the most that the stages from each one on can save.
  void run() {
    const int count = length(plan_.stages);
    std::vector<double> spilling(count);
    std::ranges::transform(plan_.stages, spilling.begin(),
                           [&](const Stage& stage) { return spilling_cycles(stage); });
    if (!forced_ && std::reduce(spilling.begin(), spilling.end()) <= least_worth_finding()) return;
    for (int s = 0; s < count; ++s) note_accesses(s);
    std::vector<double> saved(count + 1);
    std::vector<std::optional<Relay>> starting(count);
    for (int first = count - 1; first >= 0; --first) {
      saved[first] = saved[first + 1];
      double most = 0;
      for (int last = first + 1; last < std::min(first + kLongestRelay, count); ++last) {
        most += spilling[last - 1];
        if (!forced_ && most <= least_worth_finding()) continue;
        std::optional<Relay> relay = outline(first, last);
        const double own = relay ? saved_cycles(*relay) : 0;
        if (own <= 0 || own + saved[last + 1] <= saved[first] || is_gauged(*relay)) continue;
        saved[first] = own + saved[last + 1];
        starting[first] = std::move(relay);
      }
    }
    for (int s = 0; s < count; ++s) {
      const std::optional<Relay>& relay = starting[s];
      if (!relay) continue;
      std::ranges::copy(by_rows(*relay), plan_.stages.begin() + s);
      s = plan_.relays.emplace_back(*relay).last;
    }
  }

 private:
  // Buffers count downwards from -1, and the values that have none yet upwards.
  Home& home_of(Id id) {
    const Id root = graph_.view_root(id);
    const int buffer = plan_.placements[root].buffer;
    return homes_[buffer >= 0 ? -1 - buffer : root];
  }

  // Whether each of its rows is one stretch of memory, which it shares only with those of its home.
  bool lies_in_rows(Id id, Id like) const {
    const plan::Placement& place = plan_.placements[id];
    const Node& node = graph_[id];
    if (node.kind() == Kind::view || node.dtype != Dtype::float32 || node.rank() <= kRowAxis ||
        !place.channel_offsets.empty() ||
        (place.buffer >= 0 && place.buffer < plan_.first_workspace))
      return false;
    Index reach = place.offset;
    for (int axis = 1; axis < node.rank(); ++axis)
      reach += axis == kRowAxis ? 0 : (node.shape[axis] - 1) * place.strides[axis];
    return reach < place.strides[kRowAxis] && place.strides == plan_.placements[like].strides &&
           node.shape[0] == graph_[like].shape[0] &&
           node.shape[kRowAxis] == graph_[like].shape[kRowAxis];
  }

  void note_accesses(int s) {
    const Stage& stage = plan_.stages[s];
    const auto note = [&](Id id, bool by_rows, bool writes = false) {
      Home& home = home_of(id);
      if (home.first_stage < 0) home.first_stage = s;
      home.last_stage = s;
      if (!contains(home.values, id)) home.values.push_back(id);
      home.may_be_carried = home.may_be_carried && by_rows && lies_in_rows(id, home.values[0]) &&
                            !stage.is_routine() && graph_[id].shape[0] == stage.domain[0];
      if (writes) home.last_writer = s;
      if (!writes && home.first_reader < 0) home.first_reader = s;
    };
    // A contraction and an intake read all operands whole, but for the one that flows through them.
    std::vector<Id> readers = stage.intake.nodes;
    if (stage.contraction) readers.push_back(stage.steps[0].node);
    // Circular padding would have each turn at either end need all rows.
    bool flows =
        std::ranges::count(readers, Op::circular_pad, [&](Id id) { return graph_[id].op; }) == 0;
    for (const Id reader : readers) {
      for (const Id id : graph_[reader].operands) {
        if (!contains(readers, id))
          note(id, id == stage.intake.source && std::exchange(flows, false));
      }
    }
    for (const Step& step : stage.steps) {
      if (step.action == Action::load) note(step.node, !step.kept);
      if (step.stored) note(step.node, !step.open, true);
    }
  }

  bool may_be_link(const Stage& stage) const {
    return stage.rank() > kRowAxis && !stage.is_routine() && !stage.is_fast() &&
           !stage.has_blocks() && !(stage.contraction && stage.layer().is_linear);
  }

  // What each core loses if a value of so many floats goes through memory.
  double spilling_cycles(double floats) const {
    const auto& k = machine_.costs->relay;
    const double bytes = floats * sizeof(float);
    const double own = bytes / machine_.cores;
    return own / kCellBytes *
           (k.past_l2 * spilled(own, real(machine_.l2_bytes)) +
            k.distant * spilled(bytes, kSharedCacheBytes));
  }

  // The same for all that a stage stores.
  double spilling_cycles(const Stage& stage) const {
    double cycles = 0;
    for (const Step& step : stage.steps) {
      const Shape& shape = graph_[step.node].shape;
      if (!step.stored || length(shape) <= kRowAxis) continue;
      cycles += spilling_cycles(real(shape[0] * shape[kRowAxis]) *
                                real(plan_.placements[step.node].strides[kRowAxis]));
    }
    return cycles;
  }

  double least_worth_finding() const { return plan_.policy.hurries ? kCyclesToFindOut : 0; }

  // With a tray for all that the stages store, but for the last.
  std::optional<Relay> outline(int first, int last) {
    Relay relay{first, last};
    const Index samples = plan_.stages[last].domain[0];
    const auto stays_inside = [&](const Step& step) {
      if (!step.stored) return true;
      const Home& home = home_of(step.node);
      return home.may_be_carried && home.first_stage >= first && home.last_stage <= last &&
             home.last_writer < home.first_reader;
    };
    for (int s = first; s <= last; ++s) {
      const Stage& stage = plan_.stages[s];
      if (!may_be_link(stage) || stage.domain[0] != samples ||
          (s < last && !std::ranges::all_of(stage.steps, stays_inside)))
        return std::nullopt;
    }
    for (int s = first; s < last; ++s) {
      for (const Step& step : plan_.stages[s].steps) {
        if (!step.stored || relay.tray_of(step.node) >= 0) continue;
        relay.trays.push_back({home_of(step.node).values, graph_[step.node].shape[kRowAxis],
                               plan_.placements[step.node].strides[kRowAxis]});
      }
    }
    return length(relay.trays) <= kMostTrays ? std::optional(relay) : std::nullopt;
  }

  // Rows that two threads both compute would be read twice, and a tray cannot be read whole.
  bool is_gauged(const Relay& relay) {
    if (!gauged_) {
      gauged_ = gauged_values(plan_);
      for (const Id id : *gauged_) home_of(id).is_gauged = true;
    }
    const auto is_read = [&](Id id) { return gauged_->contains(id); };
    for (int s = relay.first; s <= relay.last; ++s) {
      const Stage& stage = plan_.stages[s];
      if ((s < relay.last &&
           std::ranges::any_of(
               stage.steps,
               [&](const Step& step) { return computes(step) && is_read(step.node); })) ||
          (s > relay.first && std::ranges::any_of(stage.intake.nodes, is_read)))
        return true;
    }
    return std::ranges::any_of(relay.trays,
                               [&](const Tray& tray) { return home_of(tray.values[0]).is_gauged; });
  }

  // The relay's stages, with tiles of a few rows of one sample and all their channels.
  std::span<const Stage> by_rows(const Relay& relay) {
    constexpr Index kLeastTurns = 4;
    for (int s = relay.first; s <= relay.last; ++s) {
      if (!by_rows_[s].steps.empty()) continue;
      Stage& stage = by_rows_[s] = plan_.stages[s];
      Axes tile = stage.domain;
      tile[0] = tile[kRowAxis] = 1;
      const auto least = static_cast<Index>(machine_.costs->relay.least_positions);
      tile[kRowAxis] = std::min(ceil_div(least, element_count(tile) / tile[1]),
                                ceil_div(stage.domain[kRowAxis], kLeastTurns));
      force_tile(plan_, machine_, tile, stage);
    }
    return std::span(by_rows_).subspan(relay.first, relay.last - relay.first + 1);
  }

  // By each core, against running the stages one after the other.
  double saved_cycles(const Relay& relay) {
    const auto& k = machine_.costs->relay;
    const double l2 = real(machine_.l2_bytes);
    const double samples = real(plan_.stages[relay.last].domain[0]);
    double saved = 0;
    double lines = 0;
    for (const Tray& tray : relay.trays) {
      const double floats = samples * real(tray.rows * tray.pitch);
      lines += floats / kCell / machine_.cores;
      saved += spilling_cycles(floats);
    }
    if (saved <= least_worth_finding() && !forced_) return 0;
    const std::span<const Stage> stages = by_rows(relay);
    if (std::ranges::any_of(stages, [](const Stage& stage) { return stage.tile[0] > 1; })) return 0;
    if (forced_) return length(stages) - 1;

    const Index turns = stages.back().tile_counts[kRowAxis];
    if (turns < 2) return 0;
    const Timetable middle(graph_, relay, stages, {turns / 2 - 1, turns / 2 + 1});
    double bytes = 0;
    for (int t = 0; t < length(relay.trays); ++t)
      bytes += real(middle.most_rows(t) * relay.trays[t].pitch) * sizeof(float);
    for (int s = 0; s < length(stages); ++s) {
      const Stage& stage = stages[s];
      if (stage.contraction) {
        const Id weights = graph_[stage.steps[0].node].operands[1];
        bytes += real(element_count(graph_[weights].shape)) * sizeof(float);
      }
      // A thread that starts anew computes rows again, and at the end it waits for part of a turn.
      const double per_row =
          stage.cycles * machine_.cores / (samples * real(stage.tile_counts[kRowAxis]));
      const double usual = real(stage.tile_counts[kRowAxis]) / real(turns);
      const double again = std::max(real(middle.tiles(s, 1, false).size()) - usual, 0.0);
      saved -= per_row * (k.starts * again + k.wait * usual);
    }
    return saved - lines * k.past_l2 * spilled(bytes, k.l2_reach * l2) -
           lines * k.distant * spilled(bytes * machine_.cores, kSharedCacheBytes);
  }

  Schedule& plan_;
  const ir::Graph& graph_;
  bool forced_;
  Machine machine_;  // With all cores, as the tiles bear on rounding.
  std::map<int, Home> homes_;
  std::vector<Stage> by_rows_;  // Each is made when it is first needed.
  std::optional<std::set<Id>> gauged_;
};

}  // namespace

void find_relays(Schedule& plan, Use use) {
  if (use == Use::never) return;
  sink_gathers(plan);
  RelayFinder(plan, use == Use::wherever_possible).run();
}

}  // namespace tailfuse::cpu
