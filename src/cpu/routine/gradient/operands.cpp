#include "cpu/routine/gradient/operands.h"

namespace tailfuse::cpu::gradient {

std::span<const float> Packer::stretch(const Box& box) const {
  Index first = 0;
  Index span = 1;
  Index count = 1;
  for (int axis = 0; axis < layout_.rank(); ++axis) {
    const Range own = {std::max<Index>(box[axis].begin, 0), std::min(box[axis].end, shape_[axis])};
    const Index stride = (*source_.strides)[axis];
    if (own.empty() || stride < 0) return {};
    first += own.begin * stride;
    span += (own.size() - 1) * stride;
    count *= own.size();
  }
  if (2 * span > 3 * count || has_gathers_) return {};
  return {(source_.data + first).floats(), static_cast<std::size_t>(source_.data.in_floats(span))};
}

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
