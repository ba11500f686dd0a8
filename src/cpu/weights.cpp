#include "cpu/weights.h"

#include "base/parallel.h"
#include "cpu/nest.h"

namespace tailfuse::cpu {

WeightPacker::WeightPacker(const Kernels& kernels, const ir::Graph& graph, const plan::Stage& stage,
                           Tensor weights)
    : kernels_(kernels),
      contraction_(stage.contraction.value()),
      shape_(graph[graph[stage.steps[0].node].operands[1]].shape),
      weights_(weights),
      transposed_(graph[stage.steps[0].node].op == ir::Op::conv_transpose) {}

void WeightPacker::pack_panel(Index block, Index depth_block, float* panel) const {
  const Shape& strides = *weights_.strides;
  const Index per_group = contraction_.group_channels;
  const Index first_in = depth_block * contraction_.depth_block;
  const Index begin = block * kCell;
  const Index end = std::min(begin + kCell, contraction_.groups * per_group);
  if (end - begin < kCell) std::fill_n(panel, panel_floats(), 0.0f);

  for (Index out = begin; out < end; out = (out / per_group + 1) * per_group) {
    const Index group = out / per_group;
    // conv and linear: w[out][in of the group]. conv_transpose: w[in][out of the group].
    const Index row = transposed_ ? group * contraction_.depth + first_in : out;
    const Index column = transposed_ ? out % per_group : first_in;
    Nest nest;
    Index per_tap = panel_floats();
    for (int axis = 2; axis < length(shape_); ++axis) {
      per_tap /= shape_[axis];
      nest.push({shape_[axis], {per_tap, strides[axis]}});
    }
    nest.push({std::min(contraction_.depth_block, contraction_.depth - first_in),
               {kCell, strides[transposed_ ? 0 : 1]}});
    nest.push({std::min(end, (group + 1) * per_group) - out, {1, strides[transposed_ ? 1 : 0]}});
    nest.copy(kernels_, panel + (out - begin),
              weights_.data + row * strides[0] + column * strides[1]);
  }
}

Buffer WeightPacker::pack_all(int threads) const {
  constexpr Index kWorthSharing = Index{1} << 14;
  const Index blocks = ceil_div(contraction_.groups * contraction_.group_channels, kCell);
  const Index per_block = depth_blocks() * panel_floats();
  Buffer packed = allocate(blocks * per_block);
  parallel_for(blocks, blocks * per_block < kWorthSharing ? 1 : threads, [&](Index block, int) {
    for (Index i = 0; i < depth_blocks(); ++i)
      pack_panel(block, i, packed.get() + block * per_block + i * panel_floats());
  });
  return packed;
}

Shape WeightPacker::identity() const {
  Shape key = {reinterpret_cast<std::intptr_t>(weights_.data), transposed_ ? 1 : 0,
               contraction_.groups, contraction_.depth_block};
  key.insert(key.end(), shape_.begin(), shape_.end());
  key.insert(key.end(), weights_.strides->begin(), weights_.strides->end());
  return key;
}

const float* WeightStore::get(const WeightPacker& packer, int threads) {
  const std::scoped_lock lock(mutex_);
  Buffer& packed = packed_[packer.identity()];
  if (!packed) packed = packer.pack_all(threads);
  return packed.get();
}

}  // namespace tailfuse::cpu
