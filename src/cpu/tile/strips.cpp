#include "cpu/tile/strips.h"

namespace tailfuse::cpu {

// Long enough for the hardware to follow each operand, unless the results go past the caches. The
// stores of two strips must then fit a core's queue.
static constexpr Index kStripCells = 256;
static constexpr Index kStreamedCells = 32;

static Index strip_cells(bool streams) { return streams ? kStreamedCells : kStripCells; }

void Strips::add(Op op, std::span<const Tile* const> operands) {
  maps_.push_back({layout_.kernels().map[static_cast<int>(op)], length(operands)});
  std::ranges::copy(operands, maps_.back().operands.begin());
}

bool Strips::starts_anywhere() const {
  return std::ranges::all_of(maps_, [&](const Map& map) {
    return std::ranges::all_of(map.operands, [&](const Tile* tile) {
      const Index stride = tile != nullptr ? tile->stride[layout_.lane_axis()] : kCell;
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
  const Index most = strip_cells(streams_);
  const Index cells_each = std::min(cells, most);
  const Index rows_each = most / cells_each;
  const auto place = [&](Plane& plane, int side, const Tile* tile) {
    plane.inner.stride[side] = tile != nullptr ? tile->stride[lane] : kCell;
    plane.outer.stride[side] = tile != nullptr ? tile->stride[across] : cells_each * kCell;
    return tile != nullptr ? layout_.locate(*tile, box) : between.data();
  };
  for (Map& map : maps_) {
    map.plane.out = place(map.plane, 0, &map == &maps_.back() ? out_ : nullptr);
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
  const Index most = strip_cells(streams_);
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
      if (map.operands[i] == nullptr) continue;
      const Index stride = plane.inner.stride[i + 1];
      plane.in[i] += strip.rows.begin * plane.outer.stride[i + 1] + strip.cells.begin * stride +
                     (stride != 0 ? strip.shift : 0);
    }
    lookahead_.share_with(plane);
    map.kernel(plane);
  }
}

}  // namespace tailfuse::cpu
