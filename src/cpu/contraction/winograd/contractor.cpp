#include "cpu/contraction/winograd/contractor.h"

#include <utility>

#include "cpu/dispatch.h"

namespace tailfuse::cpu::winograd {
namespace {

constexpr std::uint64_t kAllSkipped = ~std::uint64_t{0};

constexpr int first_bit(int level) { return level * kMostSpan; }

constexpr std::uint64_t low_bits(Index count) { return (std::uint64_t{1} << count) - 1; }

// The positions of the tile that a thread is likely to take next.
Box box_after(const Stage& stage, Box box) {
  for (int a = stage.rank() - 1; a >= 0; --a) {
    if (a == stage.lane_axis || stage.tile_counts[a] == 1) continue;
    const Index begin = box[a].end < stage.domain[a] ? box[a].end : 0;
    box[a] = {begin, std::min(begin + stage.tile[a], stage.domain[a])};
    if (begin > 0) break;
  }
  return box;
}

bool has_distant_input(const Stage& stage) {
  double bytes = real(stage.layer().depth) * sizeof(float);
  for (int a = 0; a < stage.rank(); ++a)
    bytes *= a == stage.lane_axis ? 1 : real(stage.steps[0].sliding[a].input);
  return stage.layer().groups == 1 && bytes > kSharedCacheBytes;
}

}  // namespace

PatchContractor::PatchContractor(const TileLayout& layout, const Stage& stage,
                                 const ContractionOperands& operands, const Winograd& method)
    : Contractor(layout, stage, operands),
      method_(method),
      form_(method.form()),
      window_(method.window()),
      own_(own_kernels<OwnKernels>(layout.kernels())),
      pairs_(method.pairs() ? &own_kernels<paired::OwnKernels>(layout.kernels()) : nullptr),
      is_distant_(has_distant_input(stage)),
      weights_per_tap_(method.floats_per_tap(stage)),
      weights_per_slab_(method.floats_per_slab(stage)),
      last_levels_(method.has_squares() ? 2 : 1),
      input_(layout, own_, pairs_, contraction_.depth, form_, operands.input),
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
  transformed_ = {};
  own_slabs_ = {};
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

// With a window, `tile` is for the pooled values of `box`.
bool PatchContractor::fill_groups(const Tile& tile, const Box& box, const Window& window) {
  const int lane = layout_.lane_axis();
  const Range channels = box[lane];
  const Index per_group = contraction_.group_channels;
  const Index samples = samples_in_cell(contraction_, box);
  for (Index group = channels.begin / per_group; group * per_group < channels.end; ++group) {
    Box own = tile.box;
    own[lane] = {std::max(channels.begin, group * per_group),
                 std::min(channels.end, (group + 1) * per_group)};
    Box outputs = box;
    for (Index sample = 0; sample < samples; ++sample) {
      if (samples > 1) own[0] = outputs[0] = {box[0].begin + sample, box[0].begin + sample + 1};
      grid_ = {stage_, form_, outputs};
      const bool is_new = sample == 0 && prepare_input(box, group, samples);
      if (is_new || samples > 1) screen_.judge(grid_, input_.energies(sample));
      if (window != kUnpooled && !screen_.all_pass()) return false;
      first_lane_ = sample * lanes_per_sample(contraction_.depth);
      fill_group({layout_.locate(tile, own), own, tile.stride}, window);
    }
  }
  return true;
}

// Returns false where the latest tile had the same input.
bool PatchContractor::prepare_input(const Box& box, Index group, Index samples) {
  Box wanted = grid_.patches;
  wanted[0] = box[0];
  wanted[layout_.lane_axis()] = {group, group + 1};
  if (std::exchange(transformed_, wanted) == wanted) return false;
  input_.transform(grid_, group, samples);
  if (is_distant_) input_.expect({stage_, form_, box_after(stage_, box)});
  points_ = schedule_;
  for (CellPoint& point : points_) point.input *= input_.per_point();
  return true;
}

void PatchContractor::fill_group(const Tile& tile, const Window& window) {
  place_patches(tile, window);
  const Range channels = tile.box[layout_.lane_axis()];
  const Range all = {channels.begin / kCell, ceil_div(channels.end, kCell)};
  const Index rows = grid_.rows - grid_.spare_rows;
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
    for (Index slab = all.begin; slab < all.end; slab = slabs_.end) {
      slabs_ = {slab, std::min(slab + at_once, all.end)};
      weights_ = find_weights(all);
      multiply_panel(tile, start + (slab - all.begin) * tile.stride[layout_.lane_axis()], window);
    }
  }
}

// Those of the current slabs, which are among `all` of the tile.
const float* PatchContractor::find_weights(Range all) {
  if (contraction_.loops.packs_ahead)
    return operands_.packed->data.get() + slabs_.begin * weights_per_slab_;
  float* const own = own_weights_.reserve(all.size() * weights_per_slab_);
  if (std::exchange(own_slabs_, all) != all) next_slab_ = all.begin;
  for (; next_slab_ < slabs_.end; ++next_slab_)
    method_.pack_slab(stage_, operands_.packer, next_slab_,
                      own + (next_slab_ - all.begin) * weights_per_slab_, between_);
  return own + (slabs_.begin - all.begin) * weights_per_slab_;
}

void PatchContractor::place_patches(const Tile& tile, const Window& window) {
  placed_.assign(grid_.rows, {});
  Index done = 1;  // The rows of the axes so far.
  int level = 0;
  for (int a = stage_.rank() - 1; a >= 0; --a) {
    const Cut& axis = form_[a];
    if (a == layout_.lane_axis() || axis.direct) continue;
    const Index count = axis.outputs * axis.phases / window[a];
    // Patches that do not interleave are evenly spaced, which spares the divisions.
    const Index origin = axis.output_of(grid_.patches[a].begin) / window[a] - tile.box[a].begin;
    for (Index i = grid_.patches[a].size() - 1; i >= 0; --i) {
      const Index first = origin + (axis.dilation > 1 ? axis.output_of(i) : i * count);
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

// The weights of one phase stay in L2 while the turns pass, and the results of a turn in L1.
void PatchContractor::multiply_panel(const Tile& tile, Index start, const Window& window) {
  const Index most = pairs_ != nullptr ? paired::chunk_rows(layout_.kernels().accumulators)
                                       : own_.most_cell_rows(static_cast<int>(slabs_.size()));
  const Index rows = ceil_div(grid_.rows - grid_.spare_rows, grid_.turns);
  if (pairs_ != nullptr) {
    fetches_.clear();
    for (Index slab = 0; slab < slabs_.size(); ++slab)
      fetches_.add(slab * weights_per_slab_, weights_per_tap_);
  }
  float* const results = results_.reserve(grid_.points * slabs_.size() * rows * kCell);
  next_point_ = 0;
  do {
    const Index first_point = next_point_;
    Index listed = 0;  // The rows that `lines_` is for.
    for (Index turn = 0; turn < grid_.turns; ++turn) {
      rows_ = grid_.turn(turn);
      turn_ = input_.rows(grid_, turn);
      if (std::exchange(listed, rows_.size()) != rows_.size()) {
        split_ = split_rows(rows_.size(), most);
        list_lines(tile, window);
      }
      next_point_ = first_point;
      finish_turn(tile, start, window, results);
    }
  } while (next_phase());
}

void PatchContractor::finish_turn(const Tile& tile, Index start, const Window& window,
                                  float* results) {
  std::array<Transform, 2> last;
  if (last_levels_ == 1) {
    last[0] = collect(0, results);
  } else {
    const Index step = levels_[1].inner_outputs * slabs_.size() * rows_.size() * kCell;
    const Index inner = levels_[1].cut.points_of(levels_[1].phase);
    const Index count = levels_[0].cut.points_of(levels_[0].phase) * inner;
    if (levels_.size() == 2) {
      multiply(count, results, step);
    } else {
      for (Index i = 0; i < count; ++i)
        own_.transform_output(results + i * step, collect(2, results + i * step));
    }
    last = {transform_of(0, inner * step), transform_of(1, step)};
  }
  for (int l = 0; l < last_levels_; ++l) {
    const Level& level = levels_[l];
    last[l].out_step = level.cut.phases * level.cut.dilation * tile.stride[level.axis];
    start += level.phase * tile.stride[level.axis];
  }
  Index pooled_lines = 1;
  for (int l = last_levels_; l < length(levels_); ++l) pooled_lines *= window[levels_[l].axis];
  const Scatter scatter{.tile = tile.data,
                        .start = start,
                        .in = results,
                        .bias = operands_.bias.data() + slabs_.begin * kCell,
                        .clamp = contraction_.finish.clamp,
                        .patches = patches_.data() + rows_.begin,
                        .count = rows_.size(),
                        .slabs = slabs_.size(),
                        .per_slab = tile.stride[layout_.lane_axis()],
                        .lines = lines_.data(),
                        .line_count = length(lines_),
                        .pooled_lines = pooled_lines,
                        .pooled_outputs = static_cast<int>(window[levels_[0].axis])};
  last_levels_ == 1 ? own_.scatter_output(scatter, last[0])
                    : own_.scatter_squares(scatter, last[0], last[1]);
}

// For the current phase. Those of one window follow each other.
void PatchContractor::list_lines(const Tile& tile, const Window& window) {
  lines_.assign(1, {});
  const auto repeat = [&](Index count, auto line) {
    const Index inner = length(lines_);
    lines_.resize(inner * count);
    for (Index i = count - 1; i >= 0; --i) {
      const Line outer = line(i);
      for (Index j = 0; j < inner; ++j) {
        const Line own = lines_[j];
        lines_[i * inner + j] = {outer.in + own.in, outer.start + own.start, outer.bits | own.bits};
      }
    }
  };
  const Index floats = slabs_.size() * rows_.size() * kCell;
  for (int l = length(levels_) - 1; l >= last_levels_; --l) {
    const Level& level = levels_[l];
    repeat(window[level.axis], [&](Index j) { return Line{j * level.inner_outputs * floats}; });
  }
  for (int l = length(levels_) - 1; l >= last_levels_; --l) {
    const Level& level = levels_[l];
    repeat(level.cut.outputs / window[level.axis], [&](Index j) {
      const Index place = j * level.cut.phases + level.phase;
      return Line{j * window[level.axis] * level.inner_outputs * floats,
                  place * level.cut.dilation * tile.stride[level.axis],
                  std::uint64_t{1} << (first_bit(l) + place)};
    });
  }
}

// Makes the level's results, and returns the transform that turns them into outputs. Those of each
// deeper level are transformed in place, as a store that misses L1 costs more than the transform.
Transform PatchContractor::collect(int l, float* results) {
  const Level& level = levels_[l];
  const Index step = level.inner_outputs * slabs_.size() * rows_.size() * kCell;
  const Index count = level.cut.points_of(level.phase);
  if (l + 1 < length(levels_)) {
    for (Index i = 0; i < count; ++i)
      own_.transform_output(results + i * step, collect(l + 1, results + i * step));
  } else {
    multiply(count, results, step);
  }
  return transform_of(l, step);
}

Transform PatchContractor::transform_of(int l, Index in_step) const {
  const Level& level = levels_[l];
  return {.points = static_cast<int>(level.cut.points()),
          .outputs = static_cast<int>(level.cut.outputs),
          .has_last_point = level.cut.points_of(level.phase) == level.cut.points(),
          .in_step = in_step,
          .bit = first_bit(l) + static_cast<int>(level.phase),
          .bit_step = static_cast<int>(level.cut.phases)};
}

// For the next points.
void PatchContractor::multiply(Index count, float* out, Index out_per_point) {
  if (taps_.empty()) std::fill_n(out, count * out_per_point, 0.0f);
  pairs_ != nullptr ? multiply_in_pairs(count, out, out_per_point)
                    : multiply_points(count, out, out_per_point);
  next_point_ += count;
}

void PatchContractor::multiply_points(Index count, float* out, Index out_per_point) {
  constexpr Index kRunsPerPass = kPassDepth / kCell;
  for (Index first = 0; first < length(runs_); first += kRunsPerPass) {
    own_.multiply_cells({.input = turn_.values + first_lane_,
                         .weights = weights_,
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
                         .accumulates = first > 0,
                         .stretches = input_.stretches()});
  }
}

void PatchContractor::multiply_in_pairs(Index count, float* out, Index out_per_point) {
  const Index second = slabs_.size() - 1;
  for (const Tap& tap : taps_) {
    const Index slice = tap.slice * input_.per_slice();
    pairs_->multiply_cells({.rows = {turn_.values + slice + tap.row * kCell, turn_.per_cell,
                                     turn_.notes + slice + tap.row, turn_.pitch},
                            .split = split_,
                            .terms = contraction_.depth,
                            .slab = weights_ + tap.weights,
                            .out = out,
                            .to_second_slab = second * weights_per_slab_,
                            .to_second_out = second * rows_.size() * kCell,
                            .accumulates = &tap != taps_.data(),
                            .ahead = weights_ + tap.weights,
                            .fetches = fetches_.over(split_.chunks, contraction_.depth),
                            .points = points_.data() + next_point_,
                            .point_count = count,
                            .out_per_point = out_per_point});
  }
}

}  // namespace tailfuse::cpu::winograd
