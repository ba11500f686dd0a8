// A tile's input under the planar method: for each input channel a box with its padding, whose
// rows are split by the stride along the lanes. So each tap of a vector of outputs is one load.
#pragma once

#include "cpu/contraction/contractor.h"

namespace tailfuse::cpu::direct {

// The inputs that these outputs read along an axis, with the padding.
Range padded_inputs(const Sliding& sliding, Range out);

// Outputs that lie this far apart take the same taps.
inline Index period_of(const Sliding& sliding) {
  return sliding.mode == Sliding::Mode::transposed ? sliding.stride : 1;
}
// And their inputs lie this far apart.
inline Index input_step_of(const Sliding& sliding) { return sliding.stride / period_of(sliding); }

class Planes {
 public:
  Planes(const TileLayout& layout, const Stage& stage, const Tensor& source)
      : layout_(layout),
        sliding_(stage.steps[0].sliding),
        source_(source),
        last_(stage.rank() - 1) {}

  // For this box of outputs, and so many input channels.
  void lay_out(const Box& out, Index channels);
  const float* pack(Range channels);
  void forget() { is_clear_ = false; }

  Index stride(int axis) const { return strides_[axis]; }
  // Where output `out` finds this tap along an axis, unless that meets no input or padding.
  std::optional<Index> offset(int axis, Index out, Index tap) const;
  // Whether it finds an input there.
  bool is_real(int axis, Index out, Index tap) const;

 private:
  std::optional<Index> input_of(int axis, Index out, Index tap) const;

  TileLayout layout_;
  const std::vector<Sliding>& sliding_;
  const Tensor& source_;
  int last_;
  Box padded_{};
  Box real_{};         // The part of that which is not padding, counted from its start.
  Strides strides_{};  // That of the last axis leads from one part of a split row to the next.
  Index floats_ = 0;
  bool is_clear_ = false;  // Its padding holds zeros.
  Scratch scratch_;
};

}  // namespace tailfuse::cpu::direct
