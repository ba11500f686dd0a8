#include "cpu/routine/gradient/weight_plan.h"

#include "cpu/tile/tile.h"

namespace tailfuse::cpu::gradient {

Range WeightPlan::Axis::inputs(Range some) const {
  const Range own = outputs(some);
  return {own.begin * sliding.stride - sliding.padding,
          (own.end - 1) * sliding.stride - sliding.padding + (taps() - 1) * sliding.dilation + 1};
}

WeightPlan::WeightPlan(const Schedule& plan, const Node& node, bool allows_winograd)
    : groups(node.attributes.groups),
      depth(node.shape[1]),
      group_channels(node.shape[0] / groups),
      is_lanewise(depth == 1 && group_channels == 1 && groups > 1) {
  for (const Sliding& sliding : ir::sliding_of_layer(plan.graph, node)) axes.push_back({sliding});
  if (allows_winograd) cut_axes(plan);
  for (const Axis& axis : axes) {
    taps *= axis.taps();
    direct_taps *= axis.direct_taps();
    points *= axis.is_cut() ? points_for(axis.patch_taps) : 1;
  }

  constexpr Index kTasksPerCore = 4;
  constexpr Index kLeastTerms = 256;  // Of a share. Fewer would not make up for merging it.
  Index terms = 1;
  for (const Axis& axis : axes) terms *= axis.terms();
  shares = ceil_div(terms, kLeastTerms);
  choose_panes(plan.machine);
  shares = std::min(shares, ceil_div(kTasksPerCore * plan.machine.cores, panes()));
  choose_chunks(plan.machine, real(terms) / real(shares));
  shares = std::min(shares, chunks());
}

// The last axis. Only with three taps is the error so small that the one before may follow.
void WeightPlan::cut_axes(const Schedule& plan) {
  constexpr Index kLeastChannels = 8;
  constexpr double kLeastGain = 1.2;  // Along an axis, with the patches that overhang it.
  const Use use = plan.policy.use("winograd");
  if (use == Use::never || is_lanewise) return;
  if (use == Use::if_it_pays && std::min(depth, group_channels) < kLeastChannels) return;
  for (int a = length(axes) - 1; a >= std::max(length(axes) - 2, 2); --a) {
    Axis cut = axes[a];
    const Sliding& sliding = cut.sliding;
    if (sliding.kernel < 3 || sliding.stride != 1 || sliding.dilation != 1) return;
    cut.patch_taps = sliding.kernel > 5 ? kPatchOutputs : static_cast<int>(sliding.kernel);
    const double gain = real(sliding.kernel * sliding.output) /
                        real(points_for(cut.patch_taps) * cut.direct_taps() * cut.terms());
    if (use == Use::if_it_pays && gain < kLeastGain) return;
    if (a + 1 < length(axes) && (cut.patch_taps != 3 || patch_taps() != 3)) return;
    axes[a] = cut;
  }
}

void WeightPlan::choose_panes(const Machine& machine) {
  constexpr Index kMostLanes = 256;
  if (is_lanewise) {
    pane_groups = round_up(ceil_div(groups, ceil_div(groups, kMostLanes)), kCell);
  } else {
    pane_groups = std::max<Index>(kCell / group_channels, 1);
  }
  pane_groups = std::min(pane_groups, groups);
  pane_in = pane_groups * depth;
  pane_out = pane_groups * group_channels;
  if (pane_groups > 1) return;
  // Its sums stay in the cache from chunk to chunk. But each pane transforms its operands again.
  const double most =
      (is_fast() ? 2 : 0.6) * real(machine.l2_bytes) / sizeof(float) / real(points * direct_taps);
  const Index panel = Index{machine.panel_slabs} * kCell;
  for (Index ins = 1, outs = 1;
       real(pane_in * pane_out) > most || panes() * shares < machine.cores;) {
    if (pane_out > pane_in && pane_out > panel) {
      pane_out = round_up(ceil_div(group_channels, ++outs), panel);
    } else if (pane_in > kCell) {
      pane_in = round_up(ceil_div(depth, ++ins), kCell);
    } else {
      break;
    }
  }
}

// It doubles the extent that adds the fewest floats for each term, or of equals the last.
void WeightPlan::choose_chunks(const Machine& machine, double most_terms) {
  const double most = (is_fast() ? 0.8 : 0.45) * real(machine.l2_bytes) / sizeof(float);
  const auto size = [&] {
    double terms = 1;
    double inputs = real(input_pitch(pane_in));
    for (const Axis& axis : axes) {
      terms *= real(axis.chunk);
      inputs *=
          real(axis.is_cut() ? points_for(axis.patch_taps) * (axis.chunk + axis.direct_taps() - 1)
                             : axis.inputs({0, axis.chunk}).size());
    }
    return std::pair(terms, inputs + terms * real(points * pitch(pane_out)));
  };
  constexpr double kLeastTerms = 32;
  constexpr double kLittleMore = 1.25;
  constexpr double kTie = 0.98;
  constexpr Index kLeastRun = 2048;  // Of floats that follow each other in memory.
  for (;;) {
    const auto [terms, floats] = size();
    Axis* best = nullptr;
    double least = INFINITY;
    const auto doubled = [](const Axis& axis) {
      return ceil_div(axis.terms(), ceil_div(axis.chunks(), 2));
    };
    for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
      const Index before = std::exchange(axis->chunk, doubled(*axis));
      const auto [more_terms, more_floats] = size();
      axis->chunk = before;
      const bool is_short =
          axis == axes.rbegin() && before * std::min(pane_in, pane_out) < kLeastRun;
      const double each = is_short ? 0 : more_floats / more_terms;
      // A wide dilation leaves no choice: most of a small chunk would be its margin.
      const bool fits = more_floats <= std::max(most, kLittleMore * floats) || terms < kLeastTerms;
      if (more_terms > terms && more_terms <= most_terms && fits && each < kTie * least)
        std::tie(best, least) = std::pair(&*axis, each);
    }
    if (best == nullptr) return;
    best->chunk = doubled(*best);
  }
}

Index WeightPlan::panes() const {
  return ceil_div(groups, pane_groups) * ceil_div(depth, pane_in) *
         ceil_div(group_channels, pane_out);
}

WeightPlan::Pane WeightPlan::pane(Index index) const {
  const Index outs = ceil_div(group_channels, pane_out);
  const Index ins = ceil_div(depth, pane_in);
  const Index first = index / outs / ins * pane_groups;
  const Index end = std::min(first + pane_groups, groups);
  const Index in = first * depth + index / outs % ins * pane_in;
  const Index out = first * group_channels + index % outs * pane_out;
  return {{in, std::min(in + pane_in, end * depth)},
          {out, std::min(out + pane_out, end * group_channels)}};
}

Index WeightPlan::chunks() const {
  Index count = 1;
  for (const Axis& axis : axes) count *= axis.chunks();
  return count;
}

Box WeightPlan::chunk(Index index) const {
  Box box{};
  for (int a = length(axes) - 1; a >= 0; index /= axes[a--].chunks()) {
    const Index first = index % axes[a].chunks() * axes[a].chunk;
    box[a] = {first, std::min(first + axes[a].chunk, axes[a].terms())};
  }
  return box;
}

Index WeightPlan::pitch(Index channels) {
  const Index floats = round_up(channels, kCell);
  return floats > Index{2} * kCell ? staggered(floats) : floats;
}

Index WeightPlan::input_pitch(Index channels) const {
  return channels < kCell && !is_fast() && !is_lanewise ? channels : pitch(channels);
}

std::string WeightPlan::describe() const {
  std::string method = is_lanewise ? "lanewise" : "direct";
  if (is_fast())
    method =
        patches_have_rows() ? "winograd F(3x3, 4x4)" : concat("winograd F(", patch_taps(), ", 4)");
  return concat(method, ", in ", shares, shares == 1 ? " share" : " shares");
}

}  // namespace tailfuse::cpu::gradient
