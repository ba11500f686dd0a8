#include "cpu/routine/walk.h"

#include <numeric>

namespace tailfuse::cpu {

Walk::Walk(const Shape& shape, std::span<const Axes> strides, Order order)
    : tensors_(length(strides)), count_(element_count(shape)) {
  Axes axes(shape.size(), 0);
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, {}, [&](Index axis) {
    return std::pair(order == Order::row_major ? 0 : std::abs(strides[0][axis]), -axis);
  });
  int depth = 0;
  for (const Index axis : axes) {
    if (shape[axis] == 1) continue;
    Level level{shape[axis]};
    bool continues = depth > 0;
    for (int t = 0; t < tensors_; ++t) {
      level.strides[t] = strides[t][axis];
      continues = continues &&
                  level.strides[t] == levels_[depth - 1].strides[t] * levels_[depth - 1].extent;
    }
    if (continues) {
      levels_[depth - 1].extent *= level.extent;
    } else {
      levels_[depth++] = level;
    }
  }
}

}  // namespace tailfuse::cpu
