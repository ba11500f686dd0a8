#include "cpu/contraction/weights.h"

#include "base/parallel.h"
#include "cpu/accuracy/energy.h"
#include "cpu/accuracy/meter.h"
#include "cpu/tile/nest.h"

namespace tailfuse::cpu {

WeightPacker::WeightPacker(const Kernels& kernels, const ir::Graph& graph, const Stage& stage,
                           Tensor weights)
    : kernels_(kernels),
      contraction_(stage.contraction.value()),
      shape_(graph[graph[stage.steps[0].node].operands[1]].shape),
      weights_(weights),
      transposed_(graph[stage.steps[0].node].op == Op::conv_transpose) {}

void WeightPacker::pack_panel(Index slab, Index depth_step, float* panel) const {
  const Index first = depth_step * contraction_.depth_step;
  pack_channels(slab, {first, std::min(first + contraction_.depth_step, contraction_.depth)},
                contraction_.depth_step, panel);
}

void WeightPacker::pack_channels(Index slab, Range channels, Index pitch, float* panel) const {
  const Shape& strides = *weights_.strides;
  // Only a transposed convolution's weights have their groups apart.
  const Index all = outputs();
  const Index per_group = transposed_ ? contraction_.group_channels : all;

  const Index begin = slab * kCell;
  const Index end = std::min(begin + kCell, all);
  if (end - begin < kCell) std::fill_n(panel, contraction_.taps * pitch * kCell, 0.0f);

  for (Index out = begin; out < end; out = (out / per_group + 1) * per_group) {
    const Index group = out / per_group;
    // conv and linear: w[out][in of the group]. conv_transpose: w[in][out of the group].
    const Index row = transposed_ ? group * contraction_.depth + channels.begin : out;
    const Index column = transposed_ ? out % per_group : channels.begin;
    pack_lanes(panel + (out - begin), pitch, weights_.data + row * strides[0] + column * strides[1],
               channels.size(), std::min(end, (group + 1) * per_group) - out);
  }
}

void WeightPacker::pack_lanes(float* panel, Index pitch, Address from, Index channels,
                              Index lanes) const {
  const Shape& strides = *weights_.strides;
  const Index taps = contraction_.taps;
  const Index per_channel = strides[transposed_ ? 0 : 1];
  const auto copy = [&](float* to, Index to_per_tap, Index to_per_channel, Range some) {
    Nest nest;
    Index per_step = taps * to_per_tap;
    for (int axis = 2; axis < length(shape_); ++axis) {
      per_step /= shape_[axis];
      nest.push({shape_[axis], {per_step, strides[axis]}});
    }
    nest.push({some.size(), {to_per_channel, per_channel}});
    nest.push({lanes, {1, strides[transposed_ ? 1 : 0]}});
    nest.copy(kernels_, to, from + some.begin * per_channel);
  };
  constexpr Index kStagedCells = 256;
  if (taps == 1 || taps > kStagedCells || per_channel != taps || lanes < kCell)
    return copy(panel, pitch * kCell, kCell, {0, channels});

  // In the order of the source this is one long transposition, where it would be many short ones.
  alignas(64) std::array<float, kStagedCells * kCell> staged;
  for (Range some; some.end < channels;) {
    some = {some.end, std::min(some.end + kStagedCells / taps, channels)};
    copy(staged.data(), kCell, taps * kCell, some);
    Nest cells;
    cells.push({taps, {pitch * kCell, kCell}});
    cells.push({some.size(), {kCell, taps * kCell}});
    cells.run(panel + some.begin * kCell, {staged.data()},
              kernels_.map[static_cast<int>(Op::copy)]);
  }
}

PackedWeights WeightPacker::pack_all(int threads) const {
  const Index per_slab = depth_steps() * panel_floats();
  Buffer packed = allocate(slabs() * per_slab);
  parallel_for(slabs(), worth_sharing() ? threads : 1, [&](Index slab, int) {
    for (Index i = 0; i < depth_steps(); ++i)
      pack_panel(slab, i, packed.get() + slab * per_slab + i * panel_floats());
  });
  return {.data = std::move(packed)};
}

bool WeightPacker::are_finite(const float* packed, Index floats) const {
  EnergyRange range;
  range.add(kernels_, {.in = {packed}, .inner = {floats, {0, 1}}});
  return std::isfinite(range.most());
}

Shape WeightPacker::layer() const {
  Shape key;
  key.reserve(4 + 2 * shape_.size());
  key.assign({reinterpret_cast<std::intptr_t>(weights_.data.at),
              static_cast<Index>(weights_.data.dtype), transposed_ ? 1 : 0, contraction_.groups});
  key.insert(key.end(), shape_.begin(), shape_.end());
  key.insert(key.end(), weights_.strides->begin(), weights_.strides->end());
  return key;
}

Shape WeightPacker::form() const {
  const Method& method = *contraction_.method;
  Shape key = {contraction_.depth_step, reinterpret_cast<std::intptr_t>(&typeid(method))};
  key.insert(key.end(), method.packing.begin(), method.packing.end());
  return key;
}

}  // namespace tailfuse::cpu
