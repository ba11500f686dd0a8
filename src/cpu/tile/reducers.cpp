#include "cpu/tile/reducers.h"

#include "cpu/tile/nest.h"
#include "cpu/tile/offsets.h"

namespace tailfuse::cpu {
namespace {

constexpr Index kLongestShortSum = 64;

Reduction reduction_of(Op op) {
  switch (op) {
    case Op::max:
    case Op::max_pool:
    case Op::adaptive_max_pool:
      return Reduction::max;
    case Op::min:
    case Op::min_pool:
      return Reduction::min;
    case Op::centred_variance:
      return Reduction::sum_squares;
    case Op::centred_sum_exp:
      return Reduction::sum_exp;
    default:
      return Reduction::sum;
  }
}

}  // namespace

void Reducer::run(const TileLayout& layout, const Node& node, const Step& step, const Tile& out,
                  const Tile& in, const Box& box, const Tile* centre, Lookahead& lookahead) {
  std::array<float, kCell> zeros{};
  const Tile origin{zeros.data()};
  if (step.squares) centre = &origin;
  const Reduction reduction = step.squares ? Reduction::sum_squares : reduction_of(node.op);
  const Kernels& kernels = layout.kernels();
  const Attributes& at = node.attributes;
  const int lane = layout.lane_axis();
  const bool averages = node.op == Op::mean || node.op == Op::centred_variance;
  const bool collapses = contains(at.axes, lane);
  const Index group = collapses ? box[lane].size() : at.groups > 1 ? node.shape[1] / at.groups : 1;
  const bool across_lanes = collapses || group > 1;

  offsets_.assign(1, 0);
  for (int level = layout.rank() - 1; level > 0; --level) {
    const int axis = layout.axis_at(level);
    if (contains(at.axes, axis)) repeat(offsets_, box[axis].size(), in.stride[axis]);
  }
  const auto count = static_cast<Index>(offsets_.size());

  // First each lane on its own, across the other reduced axes.
  Tile per_lane = in;
  per_lane.data = layout.locate(in, box);
  const bool is_one_row = collapses && count == 1;
  if (!is_one_row && (!across_lanes || count > 1 || centre != nullptr)) {
    Box kept = out.box;
    kept[lane] = box[lane];
    const float* const from = per_lane.data;
    per_lane = across_lanes ? layout.make(kept, {}, per_lane_) : out;
    Nest nest;
    for (int level = 0; level < layout.rank(); ++level) {
      const int axis = layout.axis_at(level);
      nest.push(
          {layout.cells_along(kept, axis),
           {per_lane.stride[axis], in.stride[axis], centre != nullptr ? centre->stride[axis] : 0}});
    }
    const CellReduction task{reduction, offsets_.data(), count,
                             averages ? 1.0 / static_cast<double>(count) : 1.0};
    nest.run(per_lane.data, {from, centre != nullptr ? layout.locate(*centre, out.box) : nullptr},
             [&](Plane plane) {
               lookahead.share_with(plane, count);
               kernels.reduce_cells(plane, task);
             });
  }
  if (!across_lanes) return;

  Nest positions;
  for (int level = 1; level < layout.rank(); ++level) {
    const int axis = layout.axis_at(level);
    positions.push(
        {out.box[axis].size(),
         {out.stride[axis], per_lane.stride[axis], centre != nullptr ? centre->stride[axis] : 0}});
  }
  const bool is_short =
      node.op == Op::sum && !step.squares && collapses && group <= kLongestShortSum * 4;
  const LaneReduction task{.reduction = is_short                           ? Reduction::short_sum
                                        : centre != nullptr && !is_one_row ? Reduction::sum
                                                                           : reduction,
                           .lanes = box[lane].size(),
                           .group = group,
                           .collapses = collapses,
                           .in_per_slab = per_lane.stride[lane],
                           .out_per_slab = out.stride[lane],
                           .scale = averages ? 1.0 / static_cast<double>(group) : 1.0};
  positions.run(out.data,
                {per_lane.data, centre != nullptr ? layout.locate(*centre, out.box) : nullptr},
                [&](Plane plane) {
                  if (is_one_row) lookahead.share_with(plane, group / kCell);
                  kernels.reduce_lanes(plane, task);
                });
}

void Pooler::find_segments(const Node& node, const Sliding& sliding, Range out,
                           std::vector<Segment>& found) {
  const bool counts_padding = node.op == Op::avg_pool && node.attributes.count_include_pad;
  found.clear();
  for (Index o = out.begin; o < out.end; ++o) {
    const Taps taps = sliding.taps(o);
    const Index divisor = node.op == Op::span_sum ? 1
                          : counts_padding        ? sliding.taps_with_padding(o)
                                                  : taps.count;
    if (!found.empty() && found.back().taps == taps.count && found.back().divisor == divisor) {
      Segment& last = found.back();
      if (last.out.size() == 1) last.spacing = taps.input - last.input;
      if (taps.input == last.input + last.out.size() * last.spacing) {
        ++last.out.end;
        continue;
      }
    }
    found.push_back(
        {.out = {o, o + 1}, .input = taps.input, .taps = taps.count, .divisor = divisor});
  }
}

void Pooler::run(const TileLayout& layout, const Node& node, const Step& step, const Tile& out,
                 const Tile& in, Lookahead& lookahead) {
  const int lane = layout.lane_axis();
  counts_.assign(layout.rank(), 1);
  choice_.assign(layout.rank(), 0);
  for (int axis = 0; axis < layout.rank(); ++axis) {
    if (axis == lane) continue;
    if (box_[axis] != out.box[axis])
      find_segments(node, step.sliding[axis], out.box[axis], segments_[axis]);
    counts_[axis] = length(segments_[axis]);
  }
  box_ = out.box;
  Index cells = 1;
  for (const Sliding& axis : step.sliding) cells *= std::min(axis.stride, axis.most_taps());

  do {
    Box to = out.box;
    Box from = out.box;
    Index divisor = 1;
    Nest nest;
    nest.push({layout.cells_along(to, lane), {out.stride[lane], in.stride[lane]}});
    offsets_.assign(1, 0);
    for (int level = 1; level < layout.rank(); ++level) {
      const int axis = layout.axis_at(level);
      const Segment& segment = segments_[axis][choice_[axis]];
      to[axis] = segment.out;
      from[axis].begin = segment.input;
      divisor *= segment.divisor;
      nest.push({segment.out.size(), {out.stride[axis], segment.spacing * in.stride[axis]}});
      repeat(offsets_, segment.taps, step.sliding[axis].input_step() * in.stride[axis]);
    }
    CellReduction task{reduction_of(node.op), offsets_.data(), static_cast<Index>(offsets_.size()),
                       1.0 / static_cast<double>(std::max<Index>(divisor, 1))};
    if (task.reduction == Reduction::sum && task.count <= kLongestShortSum)
      task.reduction = Reduction::short_sum;
    // A dilated window may lie wholly in the padding. It reads nothing, and `in` may be stale.
    float* const result = layout.locate(out, to);
    nest.in_order_of(0).run(result, {task.count == 0 ? result : layout.locate(in, from)},
                            [&](Plane plane) {
                              if (task.count > 0) lookahead.share_with(plane, cells, task.count);
                              layout.kernels().reduce_cells(plane, task);
                            });
  } while (advance(choice_, counts_));
}

}  // namespace tailfuse::cpu
