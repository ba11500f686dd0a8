// Tensors in memory, parts of them in scratch, and moving between the two.
#pragma once

#include <array>

#include "cpu/schedule/stage.h"
#include "cpu/tile/address.h"
#include "cpu/tile/scratch.h"

namespace tailfuse::cpu {

using Strides = std::array<Index, kMaxRank>;

struct Tensor {
  Address data{};  // Only routines meet integers and bools, and cast it.
  const Shape* strides = nullptr;
  bool is_huge = false;  // What is written to it leaves the caches before anything reads it.
  // These two are as in plan::Placement.
  const Shape* channel_offsets = nullptr;
  bool has_spare_channels = false;
  // If it lies in a relay's tray, it has no `data`, but starts so far into each thread's own.
  int tray = -1;
  Index in_tray = 0;
};

// A box of one value, as cells. Along the lane axis the box starts at a multiple of 16 and a
// stride steps one slab. An axis where the value has extent 1 has stride 0, so it broadcasts; on
// the lane axis, such a value fills its cell.
struct Tile {
  float* data = nullptr;  // The cell at the start of the box.
  Box box{};
  Strides stride{};
};

// An odd number of cells as a stride keeps its steps in different sets of the cache.
inline Index staggered(Index floats) { return floats | kCell; }

// Whether a map's results are whole cache lines that follow each other.
inline bool fills_lines(const Plane& plane) {
  return plane.inner.stride[0] == kCell && plane.outer.stride[0] % kCell == 0 &&
         reinterpret_cast<std::uintptr_t>(plane.out) % (kCell * sizeof(float)) == 0;
}

// How a stage lays out its tiles: slabs of the lane axis outermost, then the other axes in order.
// With Stage::has_whole_rows the slabs are innermost instead.
class TileLayout {
 public:
  // `trays` says where one thread's would start, if they held all rows of all samples.
  TileLayout(const Kernels& kernels, const Stage& stage, float* const* trays = nullptr)
      : kernels_(&kernels),
        trays_(trays),
        rank_(stage.rank()),
        lane_axis_(stage.lane_axis),
        staggers_slabs_(!stage.contraction),
        has_whole_rows_(stage.has_whole_rows) {}

  const Kernels& kernels() const { return *kernels_; }
  int rank() const { return rank_; }
  int lane_axis() const { return lane_axis_; }
  // The axis at a level of the layout, from the outside in.
  int axis_at(int level) const {
    return level == 0 ? lane_axis_ : level - (level <= lane_axis_ ? 1 : 0);
  }
  Index cells_along(const Box& box, int axis) const {
    return axis == lane_axis_ ? ceil_div(box[axis].size(), kCell) : box[axis].size();
  }

  Address start_of(const Tensor& tensor) const {
    return tensor.tray < 0 ? tensor.data : Address(trays_[tensor.tray] + tensor.in_tray);
  }

  // Room for `box` of a value of shape `shape`. With an empty shape, no axis broadcasts.
  Tile make(const Box& box, const Axes& shape, Scratch& scratch) const;
  bool has_adjacent_lanes(Tensor tensor) const {
    return tensor.data.holds_floats() && (*tensor.strides)[lane_axis_] == 1 &&
           tensor.channel_offsets == nullptr;
  }
  // Whether this box of the tensor lies in memory as cells, and if so, that tile.
  bool lies_in_cells(const Box& box, Tensor tensor) const {
    return has_adjacent_lanes(tensor) &&
           (box[lane_axis_].size() % kCell == 0 || (lane_axis_ == 1 && tensor.has_spare_channels));
  }
  Tile in_memory(const Box& box, Tensor tensor) const;
  // The strides and the size of the box's positions, in row-major order and `pitch` floats each.
  std::pair<Strides, Index> packed_positions(const Box& box, Index pitch) const;
  // The cell where `box` starts.
  float* locate(const Tile& tile, const Box& box) const;

  void load(const Tile& tile, Tensor from) const;
  void store(const Tile& tile, const Box& box, Tensor to) const;

  // Between tensors of one type, in both of which the lanes lie side by side.
  void copy_as_is(const Box& box, Tensor from, Tensor to) const;

  void copy(const Tile& to, const Tile& from, const Box& box) const;
  // Of the last slab, from lane `first` on. Spare lanes never reach a result, but stale bits in
  // them may be subnormal, which is slow.
  void clear_spare_lanes(const Tile& tile, Index first) const;

 private:
  void transfer(const Tile& tile, const Box& box, Tensor tensor, bool storing) const;
  void scatter(const Tile& tile, Box box, Tensor to) const;

  const Kernels* kernels_;
  float* const* trays_;
  int rank_;
  int lane_axis_;
  bool staggers_slabs_;  // Contractions count on dense tiles.
  bool has_whole_rows_;
};

}  // namespace tailfuse::cpu
