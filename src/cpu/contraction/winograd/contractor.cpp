#include "cpu/contraction/winograd/contractor.h"
#include "cpu/dispatch.h"

namespace tailfuse::cpu::winograd {
namespace {

constexpr std::uint64_t kAllSkipped = ~std::uint64_t{0};

constexpr int first_bit(int level) { return level * kMostSpan; }

constexpr std::uint64_t low_bits(Index count) { return (std::uint64_t{1} << count) - 1; }

}  // namespace

PatchContractor::PatchContractor(const TileLayout& layout, const Stage& stage,
                                 const ContractionOperands& operands, const Winograd& method)
    : Contractor(layout, stage, operands),
      form_(method.form()),
      own_(own_kernels<OwnKernels>(layout.kernels())),
      pairs_(method.pairs() ? &own_kernels<paired::OwnKernels>(layout.kernels()) : nullptr),
      weights_per_tap_(method.floats_per_tap(stage)),
      weights_per_slab_(method.floats_per_slab(stage)),
      input_(layout, own_, contraction_.depth, form_, operands.input),
      screen_(layout.kernels(), stage, form_, operands.limit) {
  for (int a = stage.rank() - 1; a >= 0; --a) {
    const Cut& axis = form_[a];
    if (axis.direct) direct_axis_ = a;
    if (!axis.transformed()) continue;
    for (Level& level : levels_) level.inner_outputs *= axis.outputs;
    levels_.push_back({.axis = a, .cut = axis});
  }
  do schedule(0, 0, 0);
  while (next_phase());
  schedule_.push_back(schedule_.front());
}

void PatchContractor::restart() {
  group_ = -1;
  input_.forget();
  screen_.restart();
  direct_.reset();
}

// Returns false after the last, and then starts over.
bool PatchContractor::next_phase() {
  for (Level& level : levels_) {
    if (++level.phase < level.cut.phases) return true;
    level.phase = 0;
  }
  return false;
}

void PatchContractor::schedule(int l, Index point, Index slot) {
  if (l == length(levels_)) {
    const Index taps =
        direct_axis_ < 0 ? levels_[0].cut.chunks : stage_.steps[0].sliding[direct_axis_].kernel;
    schedule_.push_back({point, slot * taps * weights_per_tap_});
    return;
  }
  const Cut& cut = levels_[l].cut;
  const Index phase = levels_[l].phase;
  const Index first = slot * cut.first_slot(cut.phases) + cut.first_slot(phase);
  for (Index i = 0; i < cut.points_of(phase); ++i)
    schedule(l + 1, point * cut.points() + i, first + i % cut.slots_of(phase));
}

void PatchContractor::fill(const Tile& tile) {
  const int lane = layout_.lane_axis();
  const Range channels = tile.box[lane];
  const Index per_group = contraction_.group_channels;
  for (Index group = channels.begin / per_group; group * per_group < channels.end; ++group) {
    Box box = tile.box;
    box[lane] = {std::max(channels.begin, group * per_group),
                 std::min(channels.end, (group + 1) * per_group)};
    fill_group({layout_.locate(tile, box), box, tile.stride}, group);
  }
}

void PatchContractor::fill_group(const Tile& tile, Index group) {
  if (const PatchGrid grid(stage_, form_, tile.box);
      group != group_ || grid.patches != grid_.patches) {
    grid_ = grid;
    group_ = group;
    input_.transform(grid_, group);
    if (pairs_ != nullptr) input_.equalise(grid_);
    screen_.judge(grid_, input_.energies());
    points_ = schedule_;
    for (CellPoint& point : points_) point.input *= input_.per_point();
  }
  place_patches(tile);

  const Range channels = tile.box[layout_.lane_axis()];
  const Index end_slab = ceil_div(channels.end, kCell);
  const Index rows = grid_.rows - grid_.spare_rows;
  const Index turns = ceil_div(rows, contraction_.loops.rows);
  const Index at_once = pairs_ != nullptr ? paired::slabs_at_once(layout_.kernels().vector_width)
                                          : contraction_.loops.slabs;
  const Range indices = direct_axis_ < 0 ? Range{0, 1} : tile.box[direct_axis_];
  for (Index index = indices.begin; index < indices.end; ++index) {
    const Taps taps =
        direct_axis_ < 0 ? Taps{0, 1, 0} : stage_.steps[0].sliding[direct_axis_].taps(index);
    patches_ = placed_;
    if (!screen_.all_pass() && divert_failures(tile, index, taps) == rows) continue;
    find_taps(taps);
    if (pairs_ == nullptr) find_runs();
    const Index start = direct_axis_ < 0 ? 0 : (index - indices.begin) * tile.stride[direct_axis_];
    for (Index turn = 0; turn < turns; ++turn) {
      rows_ = {rows * turn / turns, rows * (turn + 1) / turns};
      for (Index slab = channels.begin / kCell; slab < end_slab; slab = slabs_.end) {
        slabs_ = {slab, std::min(slab + at_once, end_slab)};
        multiply_panel(tile,
                       start + (slab - channels.begin / kCell) * tile.stride[layout_.lane_axis()]);
      }
    }
  }
}

void PatchContractor::place_patches(const Tile& tile) {
  placed_.assign(grid_.rows, {});
  Index done = 1;  // The rows of the axes so far.
  int level = 0;
  for (int a = stage_.rank() - 1; a >= 0; --a) {
    const Cut& axis = form_[a];
    if (a == layout_.lane_axis() || axis.direct) continue;
    for (Index i = grid_.patches[a].size() - 1; i >= 0; --i) {
      const Index first = axis.output_of(grid_.patches[a].begin + i) - tile.box[a].begin;
      const Index count = axis.outputs * axis.phases;
      const auto outputs_before = [&](Index index) {
        const Index steps =
            axis.dilation > 1 ? ceil_div(index - first, axis.dilation) : index - first;
        return low_bits(std::clamp<Index>(steps, 0, count));
      };
      const std::uint64_t outside =
          outputs_before(0) | (low_bits(count) ^ outputs_before(tile.box[a].size()));
      for (Index row = 0; row < done; ++row) {
        placed_[i * done + row] = {placed_[row].start + first * tile.stride[a],
                                   placed_[row].skipped | outside << first_bit(level)};
      }
    }
    done *= grid_.patches[a].size();
    if (axis.transformed()) ++level;
  }
}

void PatchContractor::find_taps(const Taps& taps) {
  const Sliding sliding = direct_axis_ < 0 ? Sliding{} : stage_.steps[0].sliding[direct_axis_];
  const Index first_slice = direct_axis_ < 0 ? 0 : grid_.patches[direct_axis_].begin;
  taps_.clear();
  for (Index j = 0; j < taps.count; ++j) {
    taps_.push_back({.slice = taps.input + j * sliding.input_step() - first_slice,
                     .weights = (taps.first + j * sliding.tap_step()) * weights_per_tap_});
  }
  const Cut& cut = levels_[0].cut;
  for (Index chunk = 1; chunk < cut.chunks; ++chunk)
    taps_.push_back({.row = chunk * cut.dilation, .weights = chunk * weights_per_tap_});
}

void PatchContractor::find_runs() {
  const Index depth = contraction_.depth;
  runs_.clear();
  for (const Tap& tap : taps_) {
    for (Index k = 0; k < depth; k += kCell) {
      runs_.push_back({.input = tap.slice * input_.per_slice() + tap.row * kCell +
                                k / kCell * input_.per_slab(),
                       .weights = tap.weights + k * kCell,
                       .depth = std::min<Index>(kCell, depth - k)});
    }
  }
}

// Computes directly the patches that fail at this index of the direct axis. Returns how many.
Index PatchContractor::divert_failures(const Tile& tile, Index index, const Taps& taps) {
  Box whole = tile.box;
  Index slice = 0;
  Index slice_step = 0;
  if (direct_axis_ >= 0) {
    whole[direct_axis_] = {index, index + 1};
    slice = taps.input - grid_.patches[direct_axis_].begin;
    slice_step = stage_.steps[0].sliding[direct_axis_].input_step();
  }
  std::vector<Index> failures;
  for (Index row = 0; row < grid_.rows; ++row) {
    bool passes = true;
    for (Index j = 0; j < taps.count; ++j) passes &= screen_.passes(slice + j * slice_step, row);
    if (passes) continue;
    patches_[row].skipped = kAllSkipped;
    failures.push_back(row);
  }
  if (failures.empty()) return 0;

  const Index count = length(failures);
  operands_.screened_out += count;
  if (!direct_) {
    std::call_once(operands_.fallback_once,
                   [&] { operands_.fallback = operands_.packer.pack_all(1); });
    direct_.emplace(layout_, stage_, operands_, &operands_.fallback);
  }
  if (3 * count > grid_.rows) {
    direct_->fill_part(tile, whole);
    return count;
  }
  for (const Index row : failures) {
    Box box = whole;
    for (int a = 0; a < stage_.rank(); ++a) {
      const Cut& axis = form_[a];
      if (a == layout_.lane_axis() || axis.direct) continue;
      const Index first = axis.output_of(grid_.patch_of(row, a));
      // Where patches interleave, those that pass write their own outputs afterwards.
      box[a] = {std::max(first, box[a].begin),
                std::min(first + axis.span() - axis.dilation + 1, box[a].end)};
    }
    if (std::none_of(box.begin(), box.begin() + stage_.rank(),
                     [](Range range) { return range.empty(); }))
      direct_->fill_part(tile, box);
  }
  return count;
}

void PatchContractor::multiply_panel(const Tile& tile, Index start) {
  split_ = split_rows(rows_.size(), pairs_ != nullptr
                                        ? paired::chunk_rows(layout_.kernels().accumulators)
                                        : own_.most_cell_rows(static_cast<int>(slabs_.size())));
  if (pairs_ != nullptr) share_out_fetches();
  next_point_ = 0;
  do {
    Transform transform = collect(0);
    transform.out_step =
        levels_[0].cut.phases * levels_[0].cut.dilation * tile.stride[levels_[0].axis];
    scatter(tile, start, transform);
  } while (next_phase());
}

// Makes the level's results, and returns the transform that turns them into outputs.
Transform PatchContractor::collect(int l) {
  Level& level = levels_[l];
  const Index floats = level.inner_outputs * slabs_.size() * rows_.size() * kCell;
  const Index step = staggered(floats);
  const Index count = level.cut.points_of(level.phase);
  level.results = level.scratch.reserve(level.cut.points() * step);
  if (l + 1 == length(levels_)) {
    multiply_points(count, level.results, step);
  } else {
    for (Index i = 0; i < count; ++i) {
      const Transform deeper = collect(l + 1);
      own_.transform_output(level.results + i * step, levels_[l + 1].results, deeper.out_step,
                            deeper);
    }
  }
  return {.points = static_cast<int>(level.cut.points()),
          .outputs = static_cast<int>(level.cut.outputs),
          .has_last_point = count == level.cut.points(),
          .in_step = step,
          .out_step = floats};
}

void PatchContractor::multiply_points(Index count, float* out, Index out_per_point) {
  constexpr Index kRunsPerPass = kPassDepth / kCell;
  if (taps_.empty()) std::fill_n(out, count * out_per_point, 0.0f);
  for (Index i = 0; pairs_ != nullptr && i < count; ++i)
    multiply_in_pairs(next_point_ + i, out + i * out_per_point);
  for (Index first = 0; pairs_ == nullptr && first < length(runs_); first += kRunsPerPass) {
    own_.multiply_cells({.input = input_.data() + rows_.begin * kCell,
                         .weights = operands_.packed->data.get() + slabs_.begin * weights_per_slab_,
                         .out = out,
                         .points = points_.data() + next_point_,
                         .point_count = count,
                         .out_per_point = out_per_point,
                         .runs = runs_.data() + first,
                         .run_count = std::min(length(runs_) - first, kRunsPerPass),
                         .split = split_,
                         .slabs = static_cast<int>(slabs_.size()),
                         .weights_per_slab = weights_per_slab_,
                         .out_per_slab = rows_.size() * kCell,
                         .accumulates = first > 0});
  }
  next_point_ += count;
}

// The chunks of rows prefetch the next weights.
void PatchContractor::share_out_fetches() {
  for (Index slab = 0; slab < slabs_.size(); ++slab)
    fetches_.add(slab * weights_per_slab_, weights_per_tap_);
  fetches_.share_out(split_.chunks, contraction_.depth);
}

void PatchContractor::multiply_in_pairs(Index number, float* out) {
  const float* const weights = operands_.packed->data.get() + slabs_.begin * weights_per_slab_;
  const Index second = slabs_.size() - 1;
  const CellPoint& point = schedule_[number];
  for (int j = 0; j < length(taps_); ++j) {
    const Tap& tap = taps_[j];
    const paired::CellRows<float> rows = input_.rows(point.input, tap.slice, tap.row + rows_.begin);
    const Index next = j + 1 < length(taps_) ? point.weights + taps_[j + 1].weights
                                             : schedule_[number + 1].weights + taps_[0].weights;
    pairs_->multiply_cells({.rows = {rows.values, rows.per_cell, rows.notes, rows.pitch},
                            .split = split_,
                            .terms = contraction_.depth,
                            .slab = weights + point.weights + tap.weights,
                            .out = out,
                            .to_second_slab = second * weights_per_slab_,
                            .to_second_out = second * rows_.size() * kCell,
                            .accumulates = j > 0,
                            .ahead = weights + next,
                            .offsets = fetches_.from_chunk(0)});
  }
}

void PatchContractor::scatter(const Tile& tile, Index start, const Transform& transform) {
  const Level& outermost = levels_[0];
  Scatter scatter{.tile = tile.data,
                  .in = outermost.results,
                  .patches = patches_.data() + rows_.begin,
                  .count = rows_.size(),
                  .bit = static_cast<int>(outermost.phase),
                  .bit_step = static_cast<int>(outermost.cut.phases)};
  for (Index inner = 0; inner < outermost.inner_outputs; ++inner) {
    scatter.start = start + outermost.phase * tile.stride[outermost.axis];
    scatter.other_bits = 0;
    for (int l = 1; l < length(levels_); ++l) {
      const Level& level = levels_[l];
      const Index j = inner / level.inner_outputs % level.cut.outputs;
      const Index place = j * level.cut.phases + level.phase;
      scatter.start += place * level.cut.dilation * tile.stride[level.axis];
      scatter.other_bits |= std::uint64_t{1} << (first_bit(l) + place);
    }
    for (Index slab = slabs_.begin; slab < slabs_.end; ++slab) {
      scatter.bias = operands_.bias.data() + slab * kCell;
      own_.scatter_output(scatter, transform);
      scatter.in += scatter.count * kCell;
      scatter.start += tile.stride[layout_.lane_axis()];
    }
  }
}

}  // namespace tailfuse::cpu::winograd
