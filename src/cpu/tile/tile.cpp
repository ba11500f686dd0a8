#include "cpu/tile/tile.h"

#include "cpu/tile/nest.h"

namespace tailfuse::cpu {

Tile TileLayout::make(const Box& box, const Axes& shape, Scratch& scratch) const {
  Tile tile{.box = box};
  Index floats = kCell;
  for (int level = rank_ - 1; level >= 0; --level) {
    const int axis = axis_at(has_whole_rows_ ? (level + 1) % rank_ : level);
    // Steps from slab to slab, or from row to row, would otherwise fall into few sets of the cache.
    const bool staggers =
        has_whole_rows_
            ? level <= rank_ - 2 && floats % (Index{kCell} * kCell) == 0 && box[axis].size() > 1
            : level == 0 && staggers_slabs_ && cells_along(box, axis) > 4;
    if (staggers) floats = staggered(floats);
    tile.stride[axis] = !shape.empty() && shape[axis] == 1 ? 0 : floats;
    floats *= cells_along(box, axis);
  }
  tile.data = scratch.reserve(floats);
  return tile;
}

Tile TileLayout::in_memory(const Box& box, Tensor tensor) const {
  Tile tile{start_of(tensor).floats(), box};
  for (int axis = 0; axis < rank_; ++axis) {
    tile.data += box[axis].begin * (*tensor.strides)[axis];
    tile.stride[axis] = axis == lane_axis_ ? kCell : (*tensor.strides)[axis];
  }
  return tile;
}

std::pair<Strides, Index> TileLayout::packed_positions(const Box& box, Index pitch) const {
  Strides strides{};
  for (int level = rank_ - 1; level > 0; --level) {
    strides[axis_at(level)] = pitch;
    pitch *= box[axis_at(level)].size();
  }
  return {strides, pitch};
}

float* TileLayout::locate(const Tile& tile, const Box& box) const {
  Index offset = 0;
  for (int axis = 0; axis < rank_; ++axis) {
    const Index distance = box[axis].begin - tile.box[axis].begin;
    offset += (axis == lane_axis_ ? distance / kCell : distance) * tile.stride[axis];
  }
  return tile.data + offset;
}

void TileLayout::load(const Tile& tile, Tensor from) const {
  transfer(tile, tile.box, from, false);
}

void TileLayout::store(const Tile& tile, const Box& box, Tensor to) const {
  if (to.channel_offsets != nullptr) return scatter(tile, box, to);
  transfer(tile, box, to, true);
}

void TileLayout::scatter(const Tile& tile, Box box, Tensor to) const {
  const Index* const offsets = to.channel_offsets->data();
  const Shape& strides = *to.strides;
  const Range channels = box[1];
  if (lane_axis_ != 1) {
    for (Index c = channels.begin; c < channels.end; ++c) {
      box[1] = {c, c + 1};
      transfer(tile, box, {to.data + (offsets[c] - c * strides[1]), to.strides}, true);
    }
    return;
  }
  Nest positions;
  for (int level = 1; level < rank_; ++level) {
    const int axis = axis_at(level);
    positions.push({box[axis].size(), {strides[axis], tile.stride[axis]}});
    to.data += box[axis].begin * strides[axis];
  }
  const auto scatter_plane = [&]<class To>(const PlaneOf<To, float>& plane) {
    for (Index i = 0; i < plane.outer.count; ++i) {
      for (Index j = 0; j < plane.inner.count; ++j) {
        To* out = plane.out + i * plane.outer.stride[0] + j * plane.inner.stride[0];
        const float* cell = plane.in[0] + i * plane.outer.stride[1] + j * plane.inner.stride[1];
        for (Index first = channels.begin; first < channels.end;
             first += kCell, cell += tile.stride[1]) {
          const Index lanes = std::min<Index>(kCell, channels.end - first);
          for (Index lane = 0; lane < lanes; ++lane)
            out[offsets[first + lane]] = static_cast<To>(cell[lane]);
        }
      }
    }
  };
  to.data.with_type([&](auto* out) { positions.run(out, {locate(tile, box)}, scatter_plane); });
}

void TileLayout::copy_as_is(const Box& box, Tensor from, Tensor to) const {
  const Index bytes = about(from.data.dtype).bytes;
  Address in = start_of(from);
  Address out = start_of(to);
  Nest nest;
  for (int level = 1; level <= rank_; ++level) {
    const int axis = axis_at(level % rank_);
    in += box[axis].begin * (*from.strides)[axis];
    out += box[axis].begin * (*to.strides)[axis];
    nest.push({box[axis].size(), {(*to.strides)[axis] * bytes, (*from.strides)[axis] * bytes}});
  }
  nest.push({bytes, {1, 1}});
  nest.run<std::byte>(static_cast<std::byte*>(out.at), {static_cast<const std::byte*>(in.at)},
                      [](const auto& plane) {
                        for (Index i = 0; i < plane.outer.count; ++i)
                          std::copy_n(plane.in[0] + i * plane.outer.stride[1], plane.inner.count,
                                      plane.out + i * plane.outer.stride[0]);
                      });
}

void TileLayout::copy(const Tile& to, const Tile& from, const Box& box) const {
  Nest nest;
  for (int level = 0; level < rank_; ++level) {
    const int axis = axis_at(level);
    nest.push({cells_along(box, axis), {to.stride[axis], from.stride[axis]}});
  }
  nest.push({kCell, {1, 1}});
  nest.run(locate(to, box), {locate(from, box)}, kernels_->copy);
}

void TileLayout::clear_spare_lanes(const Tile& tile, Index first) const {
  static constexpr float kZero = 0;
  Nest nest;
  for (int level = 1; level < rank_; ++level)
    nest.push({tile.box[axis_at(level)].size(), {tile.stride[axis_at(level)]}});
  nest.push({kCell - first, {1}});
  nest.run(tile.data + (cells_along(tile.box, lane_axis_) - 1) * tile.stride[lane_axis_] + first,
           {&kZero}, kernels_->copy);
}

void TileLayout::transfer(const Tile& tile, const Box& box, Tensor tensor, bool storing) const {
  const Shape& strides = *tensor.strides;
  const Address cells = locate(tile, box);
  Address memory = start_of(tensor);
  for (int axis = 0; axis < rank_; ++axis) memory += box[axis].begin * strides[axis];

  const auto loop = [&](Index count, Index in_tile, Index in_memory) {
    return Loop{count, {storing ? in_memory : in_tile, storing ? in_tile : in_memory}};
  };
  const auto push_positions = [&](Nest& nest) {
    for (int level = 1; level < rank_; ++level) {
      const int axis = axis_at(level);
      nest.push(loop(box[axis].size(), tile.stride[axis], strides[axis]));
    }
  };
  if (strides[lane_axis_] == 1 && tile.stride[lane_axis_] != 0) {
    Nest rows;
    push_positions(rows);
    const RowMove task{.lanes = box[lane_axis_].size(),
                       .per_slab = tile.stride[lane_axis_],
                       .storing = storing,
                       .streams = storing && tensor.is_huge};
    return rows.in_order_of(storing ? 0 : 1)
        .move_rows(*kernels_, storing ? memory : cells, storing ? cells : memory, task);
  }

  const auto move = [&](Index first_slab, Index slabs, Index lanes, Index lane_stride) {
    Nest nest;
    nest.push(loop(slabs, tile.stride[lane_axis_], kCell * lane_stride));
    push_positions(nest);
    nest.push(loop(lanes, 1, lane_stride));
    const Address in_tile = cells + first_slab * tile.stride[lane_axis_];
    const Address in_memory = memory + first_slab * kCell * lane_stride;
    nest.copy(*kernels_, storing ? in_memory : in_tile, storing ? in_tile : in_memory,
              storing && tensor.is_huge);
  };

  if (!storing && tile.stride[lane_axis_] == 0) return move(0, 1, kCell, 0);
  const Index whole_slabs = box[lane_axis_].size() / kCell;
  const Index rest = box[lane_axis_].size() % kCell;
  if (whole_slabs > 0) move(0, whole_slabs, kCell, strides[lane_axis_]);
  if (rest == 0) return;
  if (!storing) clear_spare_lanes(tile, 0);
  move(whole_slabs, 1, rest, strides[lane_axis_]);
}

}  // namespace tailfuse::cpu
