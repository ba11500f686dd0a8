// Weights in the micro-kernel's order: [block of 16 outputs][depth block][tap][input channel][16].
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "cpu/tile.h"

namespace tailfuse::cpu {

class WeightPacker {
 public:
  WeightPacker(const Kernels& kernels, const ir::Graph& graph, const plan::Stage& stage,
               Tensor weights);

  Index depth_blocks() const { return ceil_div(contraction_.depth, contraction_.depth_block); }
  // A panel is one block of outputs over one depth block.
  Index panel_floats() const { return contraction_.taps * contraction_.depth_block * kCell; }

  void pack_panel(Index block, Index depth_block, float* panel) const;
  Buffer pack_all(int threads) const;

  // Equal for two packers that make the same bytes, as long as the weights do not change.
  Shape identity() const;

 private:
  const Kernels& kernels_;
  const plan::Contraction& contraction_;
  const Shape& shape_;
  Tensor weights_;
  bool transposed_;
};

// Frozen weights, packed on first use.
class WeightStore {
 public:
  const float* get(const WeightPacker& packer, int threads);

 private:
  std::mutex mutex_;
  std::map<Shape, Buffer> packed_;
};

}  // namespace tailfuse::cpu
