#include "cpu/contraction/phases.h"

#include <utility>

namespace tailfuse::cpu {
namespace {

// The floats that one step along an axis moves in each buffer.
struct Pitch {
  Index input = 0;
  Index weights = 0;
  Index out = 0;
};

std::vector<Phase> phases_along(const Sliding& sliding, Range out, Range input, Pitch pitch) {
  if (sliding.is_identity()) {
    std::vector<Phase> phases(1);
    phases[0].runs.emplace_back();
    phases[0].rows.reserve(out.size());
    for (Index o = out.begin; o < out.end; ++o)
      phases[0].rows.push_back({(o - input.begin) * pitch.input, (o - out.begin) * pitch.out});
    return phases;
  }
  std::map<std::pair<Index, Index>, Phase> by_taps;
  for (Index o = out.begin; o < out.end; ++o) {
    const Taps taps = sliding.taps(o);
    Phase& phase = by_taps[{taps.first, taps.count}];
    if (phase.rows.size() == 1) phase.rows.reserve(out.end - o + 1);
    phase.runs.reserve(taps.count);
    for (Index j = 0; phase.rows.empty() && j < taps.count; ++j) {
      phase.runs.push_back({.input = j * sliding.input_step() * pitch.input,
                            .weights = (taps.first + j * sliding.tap_step()) * pitch.weights});
    }
    phase.rows.push_back({.input = taps.count == 0 ? 0 : (taps.input - input.begin) * pitch.input,
                          .out = (o - out.begin) * pitch.out});
  }
  std::vector<Phase> phases;
  phases.reserve(by_taps.size());
  for (auto& [taps, phase] : by_taps) phases.push_back(std::move(phase));
  return phases;
}

Phase cross(const Phase& outer, const Phase& inner) {
  Phase both;
  both.runs.reserve(outer.runs.size() * inner.runs.size());
  for (const TapRun& a : outer.runs) {
    for (const TapRun& b : inner.runs)
      both.runs.push_back({a.input + b.input, a.weights + b.weights});
  }
  both.rows.reserve(outer.rows.size() * inner.rows.size());
  for (const Row& a : outer.rows) {
    for (const Row& b : inner.rows) both.rows.push_back({a.input + b.input, a.out + b.out});
  }
  return both;
}

std::vector<Phase> cross(const std::vector<Phase>& outer, const std::vector<Phase>& inner) {
  std::vector<Phase> all;
  all.reserve(outer.size() * inner.size());
  for (const Phase& a : outer) {
    for (const Phase& b : inner) all.push_back(cross(a, b));
  }
  return all;
}

void merge_neighbouring_taps(std::vector<TapRun>& runs, Index depth) {
  Index count = 0;
  for (const TapRun run : runs) {
    TapRun* const last = count > 0 ? &runs[count - 1] : nullptr;
    if (last != nullptr && run.input == last->input + last->taps * depth &&
        run.weights == last->weights + last->taps * depth * kCell) {
      ++last->taps;
    } else {
      runs[count++] = run;
    }
  }
  runs.resize(count);
}

Index line_length(const Phase& phase, Index depth) {
  const auto is_like_first = [&](const TapRun& run) { return run.taps == phase.runs[0].taps; };
  if (phase.runs.empty() || !std::ranges::all_of(phase.runs, is_like_first)) return 0;
  Index line = 0;
  for (Index first = 0, end = 1; end <= length(phase.rows); ++end) {
    if (end < length(phase.rows) && phase.rows[end].input == phase.rows[end - 1].input + depth)
      continue;
    if (line > 0 && end - first != line) return 0;
    line = end - std::exchange(first, end);
  }
  return line;
}

}  // namespace

Box PhaseTable::input_box(const Box& out) const {
  Box input{};
  for (int axis = 0; axis < stage_.rank(); ++axis) {
    if (axis != stage_.lane_axis)
      input[axis] = stage_.steps[0].sliding[axis].input_range(out[axis]);
  }
  return input;
}

PhaseTable::Key PhaseTable::key(const Box& out, const Box& input) const {
  Key key{};
  for (int axis = 0; axis < stage_.rank(); ++axis) {
    if (axis == stage_.lane_axis) continue;
    const Sliding& sliding = stage_.steps[0].sliding[axis];
    const Index shift = sliding.mode == Sliding::Mode::transposed
                            ? out[axis].begin - input[axis].begin * sliding.stride
                            : out[axis].begin * sliding.stride - input[axis].begin;
    key[axis] = {out[axis].size(), input[axis].size(), input[axis].empty() ? 0 : shift};
  }
  return key;
}

const std::vector<Phase>& PhaseTable::find(const Box& out, const Box& input, Index per_channel) {
  const Key wanted = key(out, input);
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = known_.find(wanted); found != known_.end()) return found->second;
  }
  // To wait for another thread that builds the same would take longer.
  std::vector<Phase> built = build(out, input, per_channel);
  const std::scoped_lock lock(mutex_);
  return known_.try_emplace(wanted, std::move(built)).first->second;
}

std::vector<Phase> PhaseTable::build(const Box& out, const Box& input, Index per_channel) const {
  const Contraction& contraction = stage_.layer();
  std::vector<Phase> phases;
  const Index depth = stage_.method().packed_depth(contraction.depth_step);
  Pitch pitch{.input = depth * per_channel, .weights = depth * kCell, .out = kCell};
  for (int axis = stage_.rank() - 1; axis >= 0; --axis) {
    if (axis == stage_.lane_axis) continue;
    const Sliding& sliding = stage_.steps[0].sliding[axis];
    if (!contraction.in_place.empty()) pitch.input = contraction.in_place[axis];
    if (!contraction.through.empty()) pitch.out = contraction.through[axis];
    if (!sliding.is_identity() || out[axis].size() != 1) {
      std::vector<Phase> along = phases_along(sliding, out[axis], input[axis], pitch);
      phases = phases.empty() ? std::move(along) : cross(along, phases);
    }
    pitch = {pitch.input * input[axis].size(), pitch.weights * sliding.kernel,
             pitch.out * out[axis].size()};
  }
  if (phases.empty()) phases = {{.runs = {TapRun{}}, .rows = {Row{}}}};
  // A short last depth step would leave gaps between its taps.
  if (per_channel == 1 && contraction.depth % contraction.depth_step == 0) {
    for (Phase& phase : phases) {
      merge_neighbouring_taps(phase.runs, depth);
      phase.line = line_length(phase, depth);
    }
  }
  return phases;
}

void TilePhases::move_to(const Box& out) {
  input_box_ = table_.input_box(out);
  const PhaseTable::Key key = table_.key(out, input_box_);
  if (std::exchange(key_, key) != key || phases_ == nullptr)
    phases_ = &table_.find(out, input_box_, per_channel_);
}

}  // namespace tailfuse::cpu
