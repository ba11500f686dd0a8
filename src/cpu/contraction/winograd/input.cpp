#include "cpu/contraction/winograd/input.h"

#include <bit>
#include <cfloat>

#include "cpu/accuracy/energy.h"
#include "cpu/dispatch.h"
#include "cpu/tile/nest.h"

namespace tailfuse::cpu::winograd {

void PatchInput::transform(const PatchGrid& grid, Index group) {
  per_slab_ = grid.rows * kCell;
  per_slice_ = ceil_div(depth_, kCell) * per_slab_;
  per_point_ = staggered(grid.slices * per_slice_);
  data_ = result_.reserve(grid.points * per_point_);
  const Index count = round_up(grid.positions, kCell);
  energies_.assign(count, 0);
  blanks_.clear();
  if (grid.slices == 0) return;

  float* cells = cells_.reserve(count * kCell);
  for (Index first = 0; first < depth_; first += kCell) {
    const Index size = std::min<Index>(kCell, depth_ - first);
    clear_padding(grid, size, cells);
    if (grid.has_real) pack(grid, {group * depth_ + first, group * depth_ + first + size}, cells);
    layout_.kernels().add_energies(energies_.data(), cells, count);
    if (first == 0) find_blanks(grid.positions);
    mark_underflows(cells);
    transform_slab(grid, cells, data_ + first / kCell * per_slab_);
  }
}

void PatchInput::equalise(const PatchGrid& grid) {
  slices_ = grid.slices;
  note_pitch_ = round_up(grid.rows, kCell);
  notes_ = note_floats_.reserve(grid.points * slices_ * paired::kNotes * note_pitch_);
  const auto& own = own_kernels<paired::OwnKernels>(layout_.kernels());
  for (Index point = 0; point < grid.points; ++point) {
    for (Index slice = 0; slice < slices_; ++slice) {
      const paired::CellRows<float> each = rows(point, slice, 0);
      own.equalise_rows(each, {each.values, kCell, per_slab_, grid.rows, depth_});
    }
  }
}

void PatchInput::find_blanks(Index positions) {
  EnergyRange range;
  range.add(layout_.kernels(), {.in = {energies_.data()}, .inner = {positions, {0, 1}}});
  if (range.least() > 0) return;
  for (Index first = 0; first < positions; first += kCell) {
    int count = 0;
#pragma omp simd reduction(+ : count)
    for (int i = 0; i < kCell; ++i) count += energies_[first + i] == 0 ? 1 : 0;
    for (Index i = first; count > 0 && i < std::min(first + kCell, positions); ++i) {
      if (energies_[i] == 0) blanks_.push_back(i);
    }
  }
}

void PatchInput::mark_underflows(const float* cells) {
  std::erase_if(blanks_, [&](Index position) {
    std::uint32_t bits = 0;
    for (int lane = 0; lane < kCell; ++lane)
      bits |= std::bit_cast<std::uint32_t>(cells[position * kCell + lane]);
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
  box[layout_.lane_axis()] = channels;
  reader_.read(box, cells, strides);
}

// Each pass turns an axis of inputs into one of patches, and puts its points outermost.
void PatchInput::transform_slab(const PatchGrid& grid, const float* cells, float* result) {
  std::array<Index, kMaxRank> extents{};
  std::array<Index, kMaxRank> in_stride{};
  for (int a = 0; a < layout_.rank(); ++a) {
    extents[a] = grid.padded[a].size();
    in_stride[a] = grid.position_stride[a] * kCell;
  }
  const float* in = cells;
  Index in_per_point = 0;
  Index points = 1;
  for (int along = 0; along < layout_.rank(); ++along) {
    const Cut& axis = form_[along];
    if (!axis.transformed()) continue;
    extents[along] = grid.patches[along].size();
    const bool last = points * axis.points() == grid.points;
    std::array<Index, kMaxRank> out_stride{};
    Index floats = kCell;
    for (int level = layout_.rank() - 1; level > 0; --level) {
      const int a = layout_.axis_at(level);
      out_stride[a] = !last ? floats : form_[a].direct ? per_slice_ : grid.row_stride[a] * kCell;
      floats *= extents[a];
    }
    const Index out_per_point = last ? per_point_ : staggered(floats);
    float* out = last ? result : between_[0].reserve(points * axis.points() * out_per_point);

    Nest nest;
    nest.push({points, {out_per_point, in_per_point}});
    for (int level = 1; level < layout_.rank(); ++level) {
      const int a = layout_.axis_at(level);
      const Index interleaved = a == along ? axis.dilation : 1;
      nest.push({extents[a] / interleaved,
                 {out_stride[a] * interleaved,
                  in_stride[a] * interleaved * (a == along ? axis.outputs : 1)}});
      nest.push({interleaved, {out_stride[a], in_stride[a]}});
    }
    const Transform transform{.points = static_cast<int>(axis.points()),
                              .in_step = in_stride[along] * axis.dilation,
                              .out_step = points * out_per_point};
    nest.run(out, {in}, [&](const Plane& plane) { own_.transform_input(plane, transform); });

    if (!last) std::swap(between_[0], between_[1]);
    in = out;
    in_stride = out_stride;
    in_per_point = out_per_point;
    points *= axis.points();
  }
}

}  // namespace tailfuse::cpu::winograd
