// The per-tile results of a reduction that spans tiles, and their merge.
#pragma once

#include "cpu/tile/tile.h"

namespace tailfuse::cpu {

// Has the reduction's shape, but with an entry for each tile along the reduced axes.
class Partials {
 public:
  Partials(const Node& node, const Step& step);

  void take_room(Arena& arena) { values_ = arena.take(floats_); }  // For one run of the stage.
  // Where the tile at `tile_index` stores its result.
  Tensor part(const Axes& tile_index) const;

  // A centred reduction whose centre is open too was taken about each tile's own centre.
  struct Centre {
    const Partials* partials = nullptr;
    Tensor merged;
  };

  // Merges in float64, in an order that depends on the tiles alone.
  void merge(Tensor out, Centre centre, int threads) const;

 private:
  // Result number `first`, in row-major order. `overall` is its centre, if it has one.
  double merge_one(Index first, const Partials* centre, double overall) const;

  const Node& node_;
  Shape strides_;
  Index floats_;
  float* values_ = nullptr;
  // For each tile along the reduced axes: where its part starts, and its share of the elements.
  std::vector<Index> offsets_;
  std::vector<double> weights_;
};

}  // namespace tailfuse::cpu
