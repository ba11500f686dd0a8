// Weights in the micro-kernel's order: [slab of 16 outputs][depth step][tap][input channel][16].
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "budget/gains.h"
#include "cpu/tile/tile.h"

namespace tailfuse::cpu {

struct PackedWeights {
  Buffer data{};
  // For a screen. For each channel, it bounds an output's square over the root of an
  // input's energy.
  std::vector<double> gains{};
  bool is_finite = true;  // Only the methods that multiply padding find out.
};

class WeightPacker {
 public:
  WeightPacker(const Kernels& kernels, const ir::Graph& graph, const Stage& stage, Tensor weights);

  const Kernels& kernels() const { return kernels_; }
  Tensor weights() const { return weights_; }
  void move_to(float* data) { weights_.data = data; }
  Index slabs() const { return ceil_div(contraction_.groups * contraction_.group_channels, kCell); }
  bool worth_sharing() const { return slabs() * contraction_.taps * contraction_.depth >= 1024; }
  Index depth_steps() const { return ceil_div(contraction_.depth, contraction_.depth_step); }
  // A panel is one slab of outputs over one depth step.
  Index panel_floats() const { return contraction_.taps * contraction_.depth_step * kCell; }

  void pack_panel(Index slab, Index depth_step, float* panel) const;
  // Makes [tap][pitch][16] from these input channels of a group.
  void pack_channels(Index slab, Range channels, Index pitch, float* panel) const;
  PackedWeights pack_all(int threads) const;
  bool are_finite(const float* packed, Index floats) const;

  // Equal for two packers that make the same bytes, as long as the weights do not change.
  Shape identity() const;

 private:
  void pack_lanes(float* panel, Index pitch, const float* from, Index channels, Index lanes) const;

  const Kernels& kernels_;
  const Contraction& contraction_;
  const Shape& shape_;
  Tensor weights_;
  bool transposed_;
};

// Frozen weights, packed on first use.
class WeightStore {
 public:
  // No other store has the same, unlike with an address.
  std::uint64_t serial() const { return serial_; }
  const PackedWeights& get(const Shape& identity, const std::function<PackedWeights()>& pack);
  // Those of a contraction's weights, which must be frozen too.
  std::shared_ptr<const budget::WeightSquares> squares(const ir::Graph& graph,
                                                       const Node& contraction, Tensor weights);

 private:
  static inline std::atomic<std::uint64_t> latest_serial = 0;

  std::uint64_t serial_ = ++latest_serial;
  std::mutex mutex_;
  std::map<Shape, PackedWeights> packed_;
  std::map<Shape, std::shared_ptr<const budget::WeightSquares>> squares_;
};

}  // namespace tailfuse::cpu
