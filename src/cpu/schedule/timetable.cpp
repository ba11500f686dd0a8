#include "cpu/schedule/timetable.h"

#include "ir/index_map.h"

namespace tailfuse::cpu {
namespace {

Range source_rows(const ir::Graph& graph, const Stage& stage, Range rows) {
  if (stage.contraction && !rows.empty()) rows = stage.steps[0].sliding[kRowAxis].input_range(rows);
  for (int i = length(stage.intake.nodes) - 1; i >= 0; --i) {
    const Node& node = graph[stage.intake.nodes[i]];
    if (node.kind() != Kind::gather) continue;
    const ir::IndexMap map = ir::index_map(graph, node, kRowAxis);
    Range read;
    for (Index row = rows.begin; row < rows.end; ++row) {
      if (const Index source = map.source(row); source != ir::IndexMap::kFill)
        read.widen({source, source + 1});
    }
    rows = read;
  }
  return rows;
}

// For each tray, the rows that some tiles read, and those that they read or write.
struct Touches {
  std::array<Range, kMostTrays> read{};
  std::array<Range, kMostTrays> all{};
};

void add_touches(const ir::Graph& graph, const Relay& relay, const Stage& stage, Range tiles,
                 std::vector<Range>& ranges, Touches& touches) {
  const auto add = [&](Id id, Range rows, bool reads) {
    const int tray = relay.tray_of(id);
    if (tray < 0) return;
    touches.all[tray].widen(rows);
    if (reads) touches.read[tray].widen(rows);
  };
  ranges.resize(stage.steps.size());
  for (Index tile = tiles.begin; tile < tiles.end; ++tile) {
    needed_ranges(graph, stage, kRowAxis, tile, ranges);
    if (relay.tray_of(stage.intake.source) >= 0)
      add(stage.intake.source, source_rows(graph, stage, ranges[0]), true);
    for (int s = 0; s < length(stage.steps); ++s) {
      const Step& step = stage.steps[s];
      if (step.action == Action::load) add(step.node, ranges[s], true);
      if (step.stored) add(step.node, owned_range(step, kRowAxis, tile), false);
    }
  }
}

// The rows of the stage's tiles that write what has been read.
Range writers_of(const Relay& relay, const Stage& stage, const Touches& touches) {
  Range tiles;
  for (const Step& step : stage.steps) {
    const int tray = step.stored ? relay.tray_of(step.node) : -1;
    if (tray < 0 || touches.read[tray].empty()) continue;
    const auto owner = [&](Index row) {
      return (row + step.lead[kRowAxis]) / step.share[kRowAxis];
    };
    tiles.widen({owner(touches.read[tray].begin), owner(touches.read[tray].end - 1) + 1});
  }
  return tiles;
}

// Widens the ranges so that neither of their ends ever moves back.
void make_monotonic(std::vector<Range>& ranges, Index limit) {
  for (int i = length(ranges) - 1; i >= 0; --i) {
    if (!ranges[i].empty()) limit = std::min(limit, ranges[i].begin);
    ranges[i] = {limit, ranges[i].empty() ? limit : ranges[i].end};
  }
  for (int i = 1; i < length(ranges); ++i)
    ranges[i].end = std::max(ranges[i].end, ranges[i - 1].end);
}

}  // namespace

Timetable::Timetable(const ir::Graph& graph, const Relay& relay, std::span<const Stage> stages,
                     Range turns)
    : tiles_(stages.size(), std::vector<Range>(turns.size())) {
  const Index count = turns.size();
  std::vector<Range> ranges;
  std::vector<Touches> at_first(count);
  std::vector<Touches> following(count);
  // Backwards, as a stage must have written all that the later ones read.
  for (int s = length(stages) - 1; s >= 0; --s) {
    for (Index turn = 0; turn < count; ++turn) {
      tiles_[s][turn] = s + 1 == length(stages) ? Range{turns.begin + turn, turns.begin + turn + 1}
                                                : writers_of(relay, stages[s], at_first[turn]);
    }
    make_monotonic(tiles_[s], stages[s].tile_counts[kRowAxis]);
    for (Index turn = 0; turn < count; ++turn) {
      add_touches(graph, relay, stages[s], tiles(s, turn, false), ranges, at_first[turn]);
      add_touches(graph, relay, stages[s], tiles(s, turn, turn > 0), ranges, following[turn]);
    }
  }
  held_.assign(relay.trays.size(), std::vector<Held>(count));
  for (int t = 0; t < length(relay.trays); ++t) {
    ranges.clear();
    for (const Touches& touches : at_first) ranges.push_back(touches.all[t]);
    Index kept = relay.trays[t].rows;
    make_monotonic(ranges, kept);
    for (Index turn = count - 1; turn >= 0; --turn) {
      if (const Range next = following[turn].all[t]; !next.empty())
        kept = std::min(kept, next.begin);
      held_[t][turn] = {ranges[turn], kept};
    }
  }
}

Range Timetable::tiles(int stage, Index turn, bool follows_on) const {
  const Range all = tiles_[stage][turn];
  return {follows_on ? std::max(all.begin, tiles_[stage][turn - 1].end) : all.begin, all.end};
}

Index Timetable::most_rows(int tray) const {
  Index most = 0;
  for (const Held& held : held_[tray]) most = std::max(most, held.rows.size());
  return most;
}

}  // namespace tailfuse::cpu
