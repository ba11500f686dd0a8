#pragma once

#include "base/sizes.h"
#include "cpu/kernels/kernels.h"

namespace tailfuse::cpu {

// Even chunks keep the FMA units busy, where a short last one would not.
inline RowSplit split_rows(const Kernels& kernels, Index rows, Index blocks) {
  const Index chunks = ceil_div(rows, kernels.most_cell_rows(static_cast<int>(blocks)));
  const Index size = ceil_div(rows, chunks);
  return {.chunks = chunks, .rows = size, .longer = rows - chunks * (size - 1)};
}

}  // namespace tailfuse::cpu
