#include "cpu/tile/strips.h"

namespace tailfuse::cpu {

// The cells that the strips of all slots have together. Cold operands take shorter turns, so that
// memory works on all of them at once.
static constexpr Index kStripCells = 256;
static constexpr Index kColdCells = 128;
// Where results go past the caches, the stores of two strips must fit a core's queue.
static constexpr Index kStreamedCells = 32;
static constexpr Index kColdAhead = 1024;  // Floats to prefetch ahead in a cold operand.

Index Strips::strip_cells() const {
  constexpr Index kCellsAtOnce = 4;  // The maps are slower on fewer.
  const Index room = (has_cold_ ? kColdCells : kStripCells) / std::max<Index>(length(slots_), 1);
  const Index cells = room < kCellsAtOnce ? 1 : room - room % kCellsAtOnce;
  return streams_ ? std::min(cells, kStreamedCells) : cells;
}

void Strips::add(Op op, std::span<const Operand> operands, int slot) {
  if (!maps_.empty() && std::ranges::count(slots_, maps_.back().slot) == 0)
    slots_.push_back(maps_.back().slot);
  maps_.push_back({layout_.kernels().map[static_cast<int>(op)], length(operands), slot});
  std::ranges::copy(operands, maps_.back().operands.begin());
  has_cold_ = has_cold_ || std::ranges::any_of(operands, &Operand::is_cold);
}

bool Strips::starts_anywhere() const {
  return std::ranges::all_of(maps_, [&](const Map& map) {
    return std::ranges::all_of(map.operands, [&](const Operand& operand) {
      const Index stride =
          operand.tile != nullptr ? operand.tile->stride[layout_.lane_axis()] : kCell;
      return stride == 0 || stride == kCell;
    });
  });
}

void Strips::run(const Tile& out, bool is_ragged, bool streams) {
  out_ = &out;
  is_ragged_ = is_ragged;
  streams_ = streams;
  run_from(1, box_);
}

void Strips::run_from(int level, Box box) {
  if (level + 1 >= layout_.rank()) return run_plane(box);
  const int axis = layout_.axis_at(level);
  for (Index i = box_[axis].begin; i < box_[axis].end; ++i) {
    box[axis] = {i, i + 1};
    run_from(level + 1, box);
  }
}

// The lanes, and the innermost of the other axes.
void Strips::run_plane(const Box& box) {
  alignas(64) std::array<float, kStripCells * kCell> between;
  const int lane = layout_.lane_axis();
  const int across = layout_.axis_at(layout_.rank() - 1);
  const Index rows = across != lane ? box[across].size() : 1;
  const Index cells = layout_.cells_along(box, lane);
  const Index most = strip_cells();
  const Index cells_each = std::min(cells, most);
  const Index rows_each = most / cells_each;
  const auto place = [&](Plane& plane, int side, const Operand& operand) {
    const Tile* const tile = operand.tile;
    plane.inner.stride[side] = tile != nullptr ? tile->stride[lane] : kCell;
    plane.outer.stride[side] = tile != nullptr ? tile->stride[across] : cells_each * kCell;
    if (tile != nullptr) return layout_.locate(*tile, box);
    return &between[(std::ranges::find(slots_, operand.slot) - slots_.begin()) * most * kCell];
  };
  for (Map& map : maps_) {
    map.plane.out = place(map.plane, 0, {&map == &maps_.back() ? out_ : nullptr, map.slot});
    for (int i = 0; i < map.count; ++i) map.plane.in[i] = place(map.plane, i + 1, map.operands[i]);
  }
  if (is_ragged_) {
    for (Index row = 0; row < rows; ++row) run_ragged_row(row, box[lane].size());
    return;
  }
  const Plane& last = maps_.back().plane;
  const bool streams = streams_ && fills_lines(last);
  for (Index row = 0; row < rows; row += rows_each) {
    for (Index cell = 0; cell < cells; cell += cells_each) {
      run_strip(
          {{row, std::min(row + rows_each, rows)}, {cell, std::min(cell + cells_each, cells)}},
          last.out + row * last.outer.stride[0] + cell * last.inner.stride[0], streams);
    }
  }
}

// Its cells are shifted to the lines of the result. Each end takes a part of one more cell.
void Strips::run_ragged_row(Index row, Index lanes) {
  const Plane& last = maps_.back().plane;
  float* const out = last.out + row * last.outer.stride[0];
  const Range rows{row, row + 1};
  const Index lead = floats_to_line(out);
  const Index cells = (lanes - lead) / kCell;
  const Index rest = (lanes - lead) % kCell;
  const Index most = strip_cells();
  std::array<float, kCell> end;
  run_strip({rows, {0, 1}}, end.data(), false);
  std::copy_n(end.begin(), lead, out);
  for (Index cell = 0; cell < cells; cell += most)
    run_strip({rows, {cell, std::min(cell + most, cells)}, lead}, out + lead + cell * kCell,
              streams_);
  run_strip({rows, {0, 1}, lanes - kCell}, end.data(), false);
  std::copy_n(end.end() - rest, rest, out + lanes - rest);
}

void Strips::run_strip(const Strip& strip, float* out, bool streams) {
  for (const Map& map : maps_) {
    Plane plane = map.plane;
    plane.outer.count = strip.rows.size();
    plane.inner.count = strip.cells.size();
    if (&map == &maps_.back()) {
      plane.out = out;
      plane.streams = streams;
    }
    for (int i = 0; i < map.count; ++i) {
      if (map.operands[i].tile == nullptr) continue;
      const Index stride = plane.inner.stride[i + 1];
      plane.in[i] += strip.rows.begin * plane.outer.stride[i + 1] + strip.cells.begin * stride +
                     (stride != 0 ? strip.shift : 0);
      const bool is_one_stretch =
          plane.outer.count == 1 || plane.outer.stride[i + 1] == plane.inner.count * kCell;
      if (map.operands[i].is_cold && stride == kCell && is_one_stretch) {
        plane.ahead = plane.in[i] + kColdAhead;
        plane.ahead_per_cell = kCell;
      }
    }
    if (!has_cold_) lookahead_.share_with(plane);
    map.kernel(plane);
  }
}

}  // namespace tailfuse::cpu
