#include "base/sizes.h"

namespace tailfuse {

Shape dense_strides(const Shape& shape, int innermost) {
  Shape strides(shape.size(), 1);
  Index stride = innermost < 0 ? 1 : std::max<Index>(shape[innermost], 1);
  for (int axis = length(shape) - 1; axis >= 0; --axis) {
    if (axis == innermost) continue;
    strides[axis] = stride;
    stride *= std::max<Index>(shape[axis], 1);
  }
  return strides;
}

std::optional<Shape> reshaped_strides(const Shape& from, const Shape& strides, const Shape& to) {
  Shape result(to.size(), 1);
  if (element_count(from) == 0) return result;
  // From the innermost axis outwards, each new axis is cut from an evenly spaced run of elements.
  int source = length(from) - 1;
  Index run = 1;
  Index stride = 1;
  for (int axis = length(to) - 1; axis >= 0; --axis) {
    for (; run % to[axis] != 0; --source) {
      if (from[source] == 1) continue;
      if (run == 1) stride = strides[source];
      if (strides[source] != stride * run) return std::nullopt;
      run *= from[source];
    }
    result[axis] = stride;
    stride *= to[axis];
    run /= to[axis];
  }
  return result;
}

bool advance_within(std::span<Index> index, std::span<const Index> shape) {
  for (int axis = length(shape) - 1; axis >= 0; --axis) {
    if (++index[axis] < shape[axis]) return true;
    index[axis] = 0;
  }
  return false;
}

}  // namespace tailfuse
