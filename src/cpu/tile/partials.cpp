#include "cpu/tile/partials.h"

#include <cmath>
#include <numeric>

#include "base/parallel.h"

namespace tailfuse::cpu {
namespace {

Index offset_of(std::span<const Index> index, const Shape& strides) {
  return std::inner_product(strides.begin(), strides.end(), index.begin(), Index{0});
}

}  // namespace

Partials::Partials(const Node& node, const Step& step) : node_(node) {
  const Shape& axes = node.attributes.axes;
  Shape tiles(node.shape.size(), 1);
  for (const Index axis : axes) tiles[axis] = owner_count(step, static_cast<int>(axis));
  // Tiles outermost, so that no two threads write to neighbouring floats.
  strides_ = dense_strides(node.shape);
  const Shape tile_strides = dense_strides(tiles);
  for (const Index axis : axes) strides_[axis] = tile_strides[axis] * element_count(node.shape);
  floats_ = element_count(tiles) * element_count(node.shape);

  Shape index(tiles.size());
  do {
    double weight = 1;
    for (const Index axis : axes) {
      const Index owned = owned_range(step, static_cast<int>(axis), index[axis]).size();
      weight *= static_cast<double>(owned) / static_cast<double>(step.domain[axis]);
    }
    offsets_.push_back(offset_of(index, strides_));
    weights_.push_back(weight);
  } while (advance(index, tiles));
}

Tensor Partials::part(const Axes& tile_index) const {
  Index offset = 0;
  for (const Index axis : node_.attributes.axes) offset += tile_index[axis] * strides_[axis];
  return {values_ + offset, &strides_};
}

double Partials::merge_one(Index first, const Partials* centre, double overall) const {
  double result = node_.op == Op::max || node_.op == Op::min ? values_[first] : 0;
  for (std::size_t tile = 0; tile < offsets_.size(); ++tile) {
    const double value = values_[first + offsets_[tile]];
    const double shift = centre != nullptr ? centre->values_[first + offsets_[tile]] - overall : 0;
    switch (node_.op) {
      case Op::max:
        if (std::isnan(value) || value > result) result = value;
        break;
      case Op::min:
        if (std::isnan(value) || value < result) result = value;
        break;
      case Op::mean:
      case Op::centred_variance:
        result += weights_[tile] * (value + shift * shift);
        break;
      default:  // A sum. Sums of exp about an infinite centre are 0 or Inf, and need no scaling.
        result += shift != 0 && std::isfinite(overall) ? value * std::exp(shift) : value;
    }
  }
  return result;
}

void Partials::merge(Tensor out, Centre centre, int threads) const {
  constexpr Index kValuesPerTask = 1 << 14;
  const Index count = element_count(node_.shape);
  const Index per_task = ceil_div(kValuesPerTask, static_cast<Index>(offsets_.size()));
  parallel_for(ceil_div(count, per_task), threads, [&](Index task, int) {
    Extents index{};
    Index first = task * per_task;
    for (int axis = node_.rank() - 1; axis >= 0; first /= node_.shape[axis--])
      index[axis] = first % node_.shape[axis];
    int inner = node_.rank() - 1;
    while (inner > 0 && node_.shape[inner] == 1) --inner;
    const Index end = std::min(count, (task + 1) * per_task);
    for (Index at = task * per_task; at < end; advance_within(index, node_.shape)) {
      const Index run = std::min(node_.shape[inner] - index[inner], end - at);
      float* const to = out.data.floats() + offset_of(index, *out.strides);
      const Tensor middle = centre.partials != nullptr ? centre.merged : out;
      const Address overall = middle.data + offset_of(index, *middle.strides);
      for (Index i = 0; i < run; ++i) {
        to[i * (*out.strides)[inner]] = static_cast<float>(
            merge_one(at + i, centre.partials,
                      centre.partials != nullptr ? overall[i * (*middle.strides)[inner]] : 0));
      }
      at += run;
      index[inner] += run - 1;
    }
  });
}

}  // namespace tailfuse::cpu
