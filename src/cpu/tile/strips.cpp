#include "cpu/tile/strips.h"

namespace tailfuse::cpu {

// Long enough for the hardware to follow each operand, unless the results go past the caches. The
// stores of two strips must then fit a core's queue.
static constexpr Index kStripCells = 256;
static constexpr Index kStreamedCells = 32;

void Strips::add(Op op, std::span<const Tile* const> operands) {
  maps_.push_back({layout_.kernels().map[static_cast<int>(op)], length(operands)});
  std::ranges::copy(operands, maps_.back().operands.begin());
}

void Strips::run(const Tile& out, bool streams, Lookahead& lookahead) {
  run_from(1, box_, out, streams, lookahead);
}

void Strips::run_from(int level, Box box, const Tile& out, bool streams, Lookahead& lookahead) {
  if (level + 1 >= layout_.rank()) return run_plane(box, out, streams, lookahead);
  const int axis = layout_.axis_at(level);
  for (Index i = box_[axis].begin; i < box_[axis].end; ++i) {
    box[axis] = {i, i + 1};
    run_from(level + 1, box, out, streams, lookahead);
  }
}

// The lanes, and the innermost of the other axes.
void Strips::run_plane(const Box& box, const Tile& out, bool streams, Lookahead& lookahead) {
  alignas(64) std::array<float, kStripCells * kCell> between;
  const int lane = layout_.lane_axis();
  const int across = layout_.axis_at(layout_.rank() - 1);
  const Index rows = across != lane ? box[across].size() : 1;
  const Index cells = layout_.cells_along(box, lane);
  const Index most = streams ? kStreamedCells : kStripCells;
  const Index cells_each = std::min(cells, most);
  const Index rows_each = most / cells_each;
  const auto place = [&](Plane& plane, int side, const Tile* tile) {
    plane.inner.stride[side] = tile != nullptr ? tile->stride[lane] : kCell;
    plane.outer.stride[side] = tile != nullptr ? tile->stride[across] : cells_each * kCell;
    return tile != nullptr ? layout_.locate(*tile, box) : between.data();
  };
  for (Map& map : maps_) {
    map.plane.out = place(map.plane, 0, &map == &maps_.back() ? &out : nullptr);
    for (int i = 0; i < map.count; ++i) map.plane.in[i] = place(map.plane, i + 1, map.operands[i]);
  }
  Plane& last = maps_.back().plane;
  last.streams = streams && fills_lines(last);

  for (Index row = 0; row < rows; row += rows_each) {
    for (Index cell = 0; cell < cells; cell += cells_each) {
      for (Map& map : maps_) {
        Plane plane = map.plane;
        plane.outer.count = std::min(rows_each, rows - row);
        plane.inner.count = std::min(cells_each, cells - cell);
        const auto offset = [&](int side) {
          return row * plane.outer.stride[side] + cell * plane.inner.stride[side];
        };
        if (&map == &maps_.back()) plane.out += offset(0);
        for (int i = 0; i < map.count; ++i)
          plane.in[i] += map.operands[i] != nullptr ? offset(i + 1) : 0;
        lookahead.share_with(plane);
        map.kernel(plane);
      }
    }
  }
}

}  // namespace tailfuse::cpu
