#include "cpu/routine/gradient/operands.h"

namespace tailfuse::cpu::gradient {

Packed Packer::read(const Box& box, Index pitch) {
  const auto [strides, floats] = layout_.packed_positions(box, pitch);
  float* const data = scratch_.reserve(floats + kCell);
  const Index channels = box[1].size();
  const bool has_spare_lanes = channels % kCell != 0 && pitch > channels;
  if (has_spare_lanes) std::fill_n(data, floats, 0.0f);

  Box inside = box;
  float* start = data;
  bool is_empty = false;
  for (int axis = 2; axis < layout_.rank(); ++axis) {
    const Range whole = box[axis];
    const Index first = std::clamp<Index>(0, whole.begin, whole.end);
    const Range own = inside[axis] = {first, std::clamp(shape_[axis], first, whole.end)};
    const Index before = (own.begin - whole.begin) * strides[axis];
    const Index after = (whole.end - own.end) * strides[axis];
    const Index period = whole.size() * strides[axis];
    for (Index at = 0; before + after > 0 && !has_spare_lanes && at < floats; at += period) {
      std::fill_n(data + at, before, 0.0f);
      std::fill_n(data + at + period - after, after, 0.0f);
    }
    start += before;
    is_empty = is_empty || own.empty();
  }
  if (!is_empty) reader_.read(inside, start, strides);
  return {data, strides, floats};
}

}  // namespace tailfuse::cpu::gradient
