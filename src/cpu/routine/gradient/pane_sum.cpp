#include "cpu/routine/gradient/pane_sum.h"

#include "base/interruption.h"
#include "cpu/tile/offsets.h"

namespace tailfuse::cpu::gradient {
namespace {

Index rows_per_tap(const WeightPlan& plan, Index channels) {
  return plan.is_lanewise ? 1 : channels;
}

// What a chunk reads of the input and of the gradient.
std::pair<Box, Box> boxes_of(const WeightPlan& plan, WeightPlan::Pane pane, const Box& chunk) {
  Box inputs{};
  Box outputs{};
  for (int a = 0; a < length(plan.axes); ++a) {
    inputs[a] = a == 1 ? pane.in : plan.axes[a].inputs(chunk[a]);
    outputs[a] = a == 1 ? pane.out : plan.axes[a].outputs(chunk[a]);
  }
  return {inputs, outputs};
}

}  // namespace

Index PaneSum::floats(const WeightPlan& plan) {
  return rows_per_tap(plan, plan.pane_in) * plan.taps * WeightPlan::pitch(plan.pane_out);
}

double PaneSum::run(const WeightPlan& plan, WeightPlan::Pane pane, Range chunks, float* sums) {
  constexpr Index kTermsAtOnce = 128;  // Their gradients stay in the first cache.
  const Index pitch = WeightPlan::pitch(plan.pane_out);
  const Index rows = rows_per_tap(plan, pane.in.size()) * plan.direct_taps;
  const Index per_point = staggered(rows * pitch);
  float* const by_point = plan.is_fast() ? by_point_.reserve(plan.points * per_point) : sums;
  const auto kernel = plan.is_lanewise ? kernels_.sum_lanes : kernels_.sum_positions;
  double squares = 0;
  listed_ = {};
  for (Index index = chunks.begin; index < chunks.end; ++index) {
    check_interruption();
    const Box chunk = plan.chunk(index);
    const Terms terms = load(plan, pane, chunk);
    list(plan, pane.in.size(), chunk, terms.x.strides);
    squares += terms.squares;
    const Index at_once = ceil_div(terms.count, ceil_div(terms.count, kTermsAtOnce));
    const Index g_pitch = WeightPlan::pitch(pane.out.size());
    Fetch fetch = index + 1 < chunks.end ? fetch_for(plan, pane, plan.chunk(index + 1)) : Fetch{};
    for (Index point = 0; point < plan.points; ++point) {
      for (Index first = 0; first < terms.count; first += at_once) {
        kernel({.x = terms.x.data + point * terms.x.floats,
                .g = terms.g.data + point * terms.g.floats + first * g_pitch,
                .out = by_point + point * per_point,
                .rows = rows_.data(),
                .row_count = rows,
                .terms = &terms_[first],
                .count = std::min(at_once, terms.count - first),
                .pitch = g_pitch,
                .channels = pane.out.size(),
                .accumulates = index > chunks.begin || first > 0,
                .fetch = &fetch});
      }
    }
  }
  if (!plan.is_fast()) return 0;
  kernels_.change_patches(
      {.change = Change::to_taps,
       .taps = plan.patch_taps(),
       .has_rows = plan.patches_have_rows(),
       .in = by_point,
       .out = sums,
       .in_steps = {points_for(plan.patch_taps()) * per_point, per_point, pitch},
       .out_steps = {plan.patch_taps() * pitch, pitch, plan.taps / plan.direct_taps * pitch},
       .patches = rows,
       .channels = round_up(pane.out.size(), kCell)});
  return squares * real(plan.taps);
}

// The steps are so long that the products of a like chunk get through it.
Fetch PaneSum::fetch_for(const WeightPlan& plan, WeightPlan::Pane pane, const Box& chunk) const {
  const Index cells_at_once = plan.is_lanewise ? kLanewiseRows : 24;
  const auto [inputs, outputs] = boxes_of(plan, pane, chunk);
  const std::span x = x_.stretch(inputs);
  const std::span g = g_.stretch(outputs);
  const Index turns = plan.points * length(terms_) *
                      ceil_div(length(rows_) * ceil_div(pane.out.size(), kCell), cells_at_once);
  return {x.data(), length(x), g.data(), length(g),
          std::min<Index>(ceil_div(length(x) + length(g), turns), kCell)};
}

PaneSum::Terms PaneSum::load(const WeightPlan& plan, WeightPlan::Pane pane, const Box& chunk) {
  const auto [inputs, outputs] = boxes_of(plan, pane, chunk);
  Index count = 1;
  Index per_term = 1;
  for (int a = 0; a < length(plan.axes); ++a) {
    count *= chunk[a].size();
    per_term *= plan.axes[a].outputs_per_term();
  }
  if (!plan.is_fast()) {
    return {x_.read(inputs, plan.input_pitch(pane.in.size())),
            g_.read(outputs, WeightPlan::pitch(pane.out.size())), count};
  }
  const auto points_of = [&](Packer& packer, Change change, Box box, Scratch& room) {
    const Packed given = packer.read(box, round_up(box[1].size(), kCell));
    for (int a = 2; a < length(plan.axes); ++a) {
      const Index further = change == Change::of_inputs ? plan.axes[a].direct_taps() - 1 : 0;
      if (plan.axes[a].is_cut()) box[a] = {chunk[a].begin, chunk[a].end + further};
    }
    return to_points(plan, change, given, box, room);
  };
  const auto [x, x_square] = points_of(x_, Change::of_inputs, inputs, x_points_);
  const auto [g, g_square] = points_of(g_, Change::of_outputs, outputs, g_points_);
  return {x, g, count, x_square * g_square * real(count * per_term)};
}

// `box` counts patches along the axes that are cut. The result has the floats of one point, and
// comes with a position's typical sum of squares.
std::pair<Packed, double> PaneSum::to_points(const WeightPlan& plan, Change change,
                                             const Packed& given, Box box, Scratch& room) const {
  const int last = length(plan.axes) - 1;
  const Index pitch = WeightPlan::pitch(box[1].size());
  Packed made{.floats = pitch};
  for (int a = last; a >= 0; --a) {
    if (a != 1) made.strides[a] = std::exchange(made.floats, made.floats * box[a].size());
  }
  const Index patches = made.floats / pitch;
  made.floats = staggered(made.floats);
  made.data = room.reserve(plan.points * made.floats);
  PatchRow row{.change = change,
               .taps = plan.patch_taps(),
               .has_rows = plan.patches_have_rows(),
               .in_steps = {given.strides[last - 1], given.strides[last],
                            kPatchOutputs * given.strides[last]},
               .out_steps = {points_for(plan.patch_taps()) * made.floats, made.floats, pitch},
               .patches = box[last].size(),
               .channels = round_up(box[1].size(), kCell)};
  double squares = 0;
  for (Index first = 0; first < patches; first += row.patches) {
    row.in = given.data;
    row.out = made.data + first * pitch;
    Index rest = first / row.patches;
    for (int a = last - 1; a >= 0; --a) {
      if (a == 1) continue;
      row.in += rest % box[a].size() * plan.axes[a].outputs_per_term() * given.strides[a];
      rest /= box[a].size();
    }
    squares += kernels_.change_patches(row);
  }
  return {made, squares / real(patches)};
}

void PaneSum::list(const WeightPlan& plan, Index channels, const Box& chunk,
                   const Strides& strides) {
  Axes extents(plan.axes.size(), 0);
  for (int a = 0; a < length(extents); ++a) extents[a] = chunk[a].size();
  if (std::exchange(listed_, extents) == extents) return;
  terms_.assign(1, 0);
  taps_.assign(1, 0);
  for (int a = length(extents) - 1; a >= 0; --a) {
    const WeightPlan::Axis& axis = plan.axes[a];
    repeat(terms_, extents[a], axis.sliding.stride * strides[a]);
    repeat(taps_, axis.direct_taps(), axis.sliding.dilation * strides[a]);
  }
  const Index pitch = WeightPlan::pitch(plan.pane_out);
  rows_.clear();
  for (Index tap = 0; tap < length(taps_); ++tap) {
    for (Index c = 0; c < rows_per_tap(plan, channels); ++c)
      rows_.push_back({taps_[tap] + c, (c * length(taps_) + tap) * pitch});
  }
}

}  // namespace tailfuse::cpu::gradient
