#pragma once

#include <vector>

#include "base/sizes.h"

namespace tailfuse::cpu {

// Repeats the offsets `count` times, `stride` apart.
inline void repeat(std::vector<Index>& offsets, Index count, Index stride) {
  if (count == 1) return;
  const auto size = static_cast<Index>(offsets.size());
  offsets.resize(size * count);
  Index* const data = offsets.data();
  if (size == 1) {
    for (Index i = 1, first = count > 0 ? data[0] : 0; i < count; ++i) data[i] = first + i * stride;
    return;
  }
  for (Index i = 1; i < count; ++i) {
    for (Index j = 0; j < size; ++j) data[i * size + j] = data[j] + i * stride;
  }
}

}  // namespace tailfuse::cpu
