#include "cpu/contraction/winograd/input.h"

#include <bit>
#include <cfloat>

#include "cpu/accuracy/energy.h"
#include "cpu/dispatch.h"
#include "cpu/tile/nest.h"

namespace tailfuse::cpu::winograd {

namespace {

// A chunk of a long kernel reads the rows of later turns, so then all lie together.
Index separate_turns(const PatchGrid& grid) { return grid.spare_rows > 0 ? 1 : grid.turns; }

Range own_rows(const PatchGrid& grid, Index turn) {
  return grid.spare_rows > 0 ? Range{0, grid.rows} : grid.turn(turn);
}

}  // namespace

void PatchInput::transform(const PatchGrid& grid, Index group, Index samples) {
  const Index rows = ceil_div(grid.rows, separate_turns(grid));
  note_pitch_ = pairs_ != nullptr ? round_up(rows, kCell) : 0;
  per_slab_ = rows * kCell;
  per_slice_ = paired::kNotes * note_pitch_ + ceil_div(depth_, kCell) * per_slab_;
  per_point_ = staggered(grid.slices * per_slice_);
  per_turn_ = grid.points * per_point_;
  data_ = result_.reserve(separate_turns(grid) * per_turn_);
  samples_ = samples;
  positions_ = round_up(grid.positions, kCell);
  energies_.assign(samples * positions_ + 1, 0);
  blanks_.clear();
  if (grid.slices == 0) return;

  float* cells = cells_.reserve(positions_ * kCell);
  for (Index first = 0; first < depth_; first += kCell) {
    const Index size = std::min<Index>(kCell, depth_ - first);
    clear_padding(grid, samples * size, cells);
    if (grid.has_real) pack(grid, {group * depth_ + first, group * depth_ + first + size}, cells);
    for (Index sample = 0, at = 0; sample < samples; ++sample, at += positions_) {
      const Range lanes = lanes_of(sample);
      layout_.kernels().add_energies(&energies_[at], cells, positions_, lanes.begin, lanes.end);
      if (first == 0) find_blanks({at, at + grid.positions});
    }
    mark_underflows(cells);
    transform_slab(grid, cells, first / kCell);
  }
  for (Index turn = 0; pairs_ != nullptr && turn < separate_turns(grid); ++turn)
    equalise(grid, turn);
}

void PatchInput::expect(const PatchGrid& grid) {
  Box box = grid.real;
  box[layout_.lane_axis()] = {0, depth_};
  reader_.list_stretches(box, expected_);
  const int each = depth_ > Index{2} * kCell ? 2 : 1;
  stretches_ = {expected_.data(), expected_.data() + expected_.size(), each};
}

paired::CellRows<float> PatchInput::rows(const PatchGrid& grid, Index turn) const {
  const bool is_apart = grid.spare_rows == 0;
  float* const notes = data_ + (is_apart ? turn * per_turn_ : 0);
  const Index row = is_apart ? 0 : grid.turn(turn).begin;
  return {notes + paired::kNotes * note_pitch_ + row * kCell, per_slab_, notes + row, note_pitch_};
}

void PatchInput::equalise(const PatchGrid& grid, Index turn) {
  const paired::CellRows<float> first = rows(grid, turn);
  const Index count = own_rows(grid, turn).size();
  for (Index point = 0; point < grid.points; ++point) {
    for (Index slice = 0; slice < grid.slices; ++slice) {
      const Index at = point * per_point_ + slice * per_slice_;
      pairs_->equalise_rows({first.values + at, per_slab_, first.notes + at, note_pitch_},
                            {first.values + at, kCell, per_slab_, count, depth_});
    }
  }
}

Range PatchInput::lanes_of(Index sample) const {
  const Index first = sample * lanes_per_sample(depth_);
  return {first, std::min<Index>(first + depth_, kCell)};
}

void PatchInput::find_blanks(Range positions) {
  EnergyRange range;
  range.add(layout_.kernels(),
            {.in = {&energies_[positions.begin]}, .inner = {positions.size(), {0, 1}}});
  if (range.least() > 0) return;
  for (Index first = positions.begin; first < positions.end; first += kCell) {
    int count = 0;
#pragma omp simd reduction(+ : count)
    for (int i = 0; i < kCell; ++i) count += energies_[first + i] == 0 ? 1 : 0;
    for (Index i = first; count > 0 && i < std::min(first + kCell, positions.end); ++i) {
      if (energies_[i] == 0) blanks_.push_back(i);
    }
  }
}

void PatchInput::mark_underflows(const float* cells) {
  std::erase_if(blanks_, [&](Index position) {
    const Index sample = samples_ > 1 ? position / positions_ : 0;
    const float* const cell = cells + (position - sample * positions_) * kCell;
    const Range lanes = lanes_of(sample);
    std::uint32_t bits = 0;
    for (Index lane = lanes.begin; lane < lanes.end; ++lane)
      bits |= std::bit_cast<std::uint32_t>(cell[lane]);
    if (bits << 1 == 0) return false;
    energies_[position] += FLT_MIN;
    return true;
  });
}

// The zeros stay from tile to tile, for as long as the input lands in the same places.
void PatchInput::clear_padding(const PatchGrid& grid, Index channels, float* cells) {
  Footprint footprint{};
  for (int a = 0; a < layout_.rank(); ++a)
    footprint[a] = {grid.padded[a].size(), grid.real[a].begin - grid.padded[a].begin,
                    grid.real[a].size()};
  const bool is_clear = footprint == footprint_ && channels >= channels_;
  footprint_ = footprint;
  channels_ = channels;
  if (is_clear) return;
  const Index covered = channels == kCell && grid.real == grid.padded ? grid.positions : 0;
  std::fill(cells + covered * kCell, cells + round_up(grid.positions, kCell) * kCell, 0.0f);
}

void PatchInput::pack(const PatchGrid& grid, Range channels, float* cells) {
  Box box = grid.real;
  Strides strides{};
  for (int a = 0; a < layout_.rank(); ++a) {
    strides[a] = grid.position_stride[a] * kCell;
    cells += (box[a].begin - grid.padded[a].begin) * strides[a];
  }
  if (samples_ > 1) {
    box[0].end = box[0].begin + samples_;
    strides[0] = lanes_per_sample(depth_);
  }
  box[layout_.lane_axis()] = channels;
  reader_.read(box, cells, strides);
}

// Each pass turns an axis of inputs into one of patches, and puts its points outermost.
void PatchInput::transform_slab(const PatchGrid& grid, const float* cells, Index slab) {
  std::array<Index, kMaxRank> extents{};
  Cells from{cells};
  for (int a = 0; a < layout_.rank(); ++a) {
    extents[a] = grid.padded[a].size();
    from.stride[a] = grid.position_stride[a] * kCell;
  }
  for (int along = 0; along < layout_.rank(); ++along) {
    const Cut& axis = form_[along];
    if (!axis.transformed()) continue;
    Cells to{.points = from.points * axis.points()};
    if (to.points == grid.points) return finish_slab(grid, along, from, slab);
    extents[along] = grid.patches[along].size();
    Index floats = kCell;
    for (int level = layout_.rank() - 1; level > 0; --level) {
      to.stride[layout_.axis_at(level)] = floats;
      floats *= extents[layout_.axis_at(level)];
    }
    to.per_point = staggered(floats);
    float* const out = between_[0].reserve(to.points * to.per_point);
    to.data = out;

    Nest nest;
    nest.push({from.points, {to.per_point, from.per_point}});
    for (int level = 1; level < layout_.rank(); ++level) {
      const int a = layout_.axis_at(level);
      const Index interleaved = a == along ? axis.dilation : 1;
      nest.push({extents[a] / interleaved,
                 {to.stride[a] * interleaved,
                  from.stride[a] * interleaved * (a == along ? axis.outputs : 1)}});
      nest.push({interleaved, {to.stride[a], from.stride[a]}});
    }
    const Transform transform{.points = static_cast<int>(axis.points()),
                              .in_step = from.stride[along] * axis.dilation,
                              .out_step = from.points * to.per_point};
    nest.run(out, {from.data}, [&](const Plane& plane) { own_.transform_input(plane, transform); });
    std::swap(between_[0], between_[1]);
    from = to;
  }
}

void PatchInput::finish_slab(const PatchGrid& grid, int along, const Cells& from, Index slab) {
  const Cut& axis = form_[along];
  Index per_slice = 0;
  if (slab == 0) starts_.assign(1, 0);
  for (int a = layout_.rank() - 1; a >= 0; --a) {
    if (form_[a].direct) per_slice = from.stride[a];
    if (slab > 0 || a == layout_.lane_axis() || form_[a].direct) continue;
    const Index inner = length(starts_);
    starts_.resize(inner * grid.patches[a].size());
    for (Index i = 1; i < grid.patches[a].size(); ++i) {
      const Index offset = from.stride[a] * (a == along ? axis.input_of(i) - axis.first_input : i);
      for (Index row = 0; row < inner; ++row) starts_[i * inner + row] = starts_[row] + offset;
    }
  }
  const Transform transform{.points = static_cast<int>(axis.points()),
                            .in_step = from.stride[along] * axis.dilation,
                            .out_step = from.points * per_point_};
  for (Index turn = 0; turn < separate_turns(grid); ++turn) {
    const Range own = own_rows(grid, turn);
    float* const out = rows(grid, turn).values + slab * per_slab_;
    for (Index slice = 0; slice < grid.slices; ++slice) {
      own_.transform_rows({.out = out + slice * per_slice_,
                           .in = from.data + slice * per_slice,
                           .starts = &starts_[own.begin],
                           .count = own.size(),
                           .lines = {from.points, {per_point_, from.per_point}}},
                          transform);
    }
  }
}

}  // namespace tailfuse::cpu::winograd
