#include "cpu/weights.h"

#include "base/parallel.h"
#include "cpu/nest.h"
#include "cpu/weight_squares.h"

namespace tailfuse::cpu {

WeightPacker::WeightPacker(const Kernels& kernels, const ir::Graph& graph, const plan::Stage& stage,
                           Tensor weights)
    : kernels_(kernels),
      contraction_(stage.contraction.value()),
      shape_(graph[graph[stage.steps[0].node].operands[1]].shape),
      weights_(weights),
      transposed_(graph[stage.steps[0].node].op == ir::Op::conv_transpose) {}

void WeightPacker::pack_panel(Index block, Index depth_block, float* panel) const {
  const Index first = depth_block * contraction_.depth_block;
  pack_channels(block, {first, std::min(first + contraction_.depth_block, contraction_.depth)},
                contraction_.depth_block, panel);
}

void WeightPacker::pack_channels(Index block, Range channels, Index pitch, float* panel) const {
  const Shape& strides = *weights_.strides;
  // Only a transposed convolution's weights have their groups apart.
  const Index all = contraction_.groups * contraction_.group_channels;
  const Index per_group = transposed_ ? contraction_.group_channels : all;

  const Index begin = block * kCell;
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

void WeightPacker::pack_lanes(float* panel, Index pitch, const float* from, Index channels,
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
    nest.copy(kernels_.copy, to, from + some.begin * per_channel);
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
              kernels_.map[static_cast<int>(ir::Op::copy)]);
  }
}

PackedWeights WeightPacker::pack_all(int threads) const {
  if (contraction_.lanes == plan::Lanes::inputs) return pack_narrow();
  const Index per_block = depth_blocks() * panel_floats();
  Buffer packed = allocate(blocks() * per_block);
  parallel_for(blocks(), worth_sharing() ? threads : 1, [&](Index block, int) {
    for (Index i = 0; i < depth_blocks(); ++i)
      pack_panel(block, i, packed.get() + block * per_block + i * panel_floats());
  });
  return {.data = std::move(packed)};
}

PackedWeights WeightPacker::pack_narrow() const {
  const Index terms = contraction_.taps * contraction_.depth;
  const Buffer panel = allocate(panel_floats());
  pack_panel(0, 0, panel.get());
  Buffer packed = allocate(contraction_.group_channels * terms + kCell);
  Nest nest;
  nest.push({contraction_.group_channels, {terms, 1}});
  nest.push({terms, {1, kCell}});
  nest.copy(kernels_.copy, packed.get(), panel.get());
  return {.data = std::move(packed)};
}

Shape WeightPacker::identity() const {
  Shape key = {reinterpret_cast<std::intptr_t>(weights_.data), transposed_ ? 1 : 0,
               contraction_.groups, contraction_.depth_block,
               static_cast<Index>(contraction_.lanes)};
  key.insert(key.end(), shape_.begin(), shape_.end());
  key.insert(key.end(), weights_.strides->begin(), weights_.strides->end());
  for (const plan::WinogradAxis& axis : contraction_.winograd)
    key.insert(key.end(), {axis.outputs, axis.taps, axis.phases, axis.chunks});
  return key;
}

const PackedWeights& WeightStore::get(const Shape& identity,
                                      const std::function<PackedWeights()>& pack) {
  const std::scoped_lock lock(mutex_);
  PackedWeights& packed = packed_[identity];
  if (!packed.data) packed = pack();
  return packed;
}

std::shared_ptr<const budget::WeightSquares> WeightStore::squares(const ir::Graph& graph,
                                                                  const ir::Node& contraction,
                                                                  Tensor weights) {
  const Shape& shape = graph[contraction.operands[1]].shape;
  Shape key = {reinterpret_cast<std::intptr_t>(weights.data), static_cast<Index>(contraction.op),
               contraction.attributes.groups};
  key.insert(key.end(), shape.begin(), shape.end());
  key.insert(key.end(), weights.strides->begin(), weights.strides->end());
  const std::scoped_lock lock(mutex_);
  auto& kept = squares_[key];
  if (!kept)
    kept = std::make_shared<budget::WeightSquares>(weight_squares(graph, contraction, weights, 1));
  return kept;
}

}  // namespace tailfuse::cpu
