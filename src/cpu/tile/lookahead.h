// Where a tile is one stretch of memory, the next is likely to follow it. The passes over a tile
// share out its prefetching, so that memory is not idle while they work in the cache.
#pragma once

#include <utility>

#include "base/cpu_info.h"
#include "cpu/tile/tile.h"

namespace tailfuse::cpu {

class Lookahead {
 public:
  explicit Lookahead(Index passes) : passes_(std::max<Index>(passes, 1)) {}

  void stop() { at_ = nullptr; }
  // Unless it has started already. A lone pass in place over what the last cache holds is faster
  // with the hardware's prefetching alone.
  void start_after(const Box& box, Tensor tensor, bool is_copied) {
    if (at_ != nullptr || tensor.tray >= 0 || (passes_ == 1 && !tensor.is_huge && !is_copied))
      return;
    Index first = 0;
    Index span = 1;
    Index floats = 1;
    for (int axis = 0; axis < length(*tensor.strides); ++axis) {
      first += box[axis].begin * (*tensor.strides)[axis];
      span += (box[axis].size() - 1) * (*tensor.strides)[axis];
      floats *= box[axis].size();
    }
    if (span != floats || span * Index{sizeof(float)} > cpu_info().l2_bytes / 2) return;
    at_ = (tensor.data + first + span).floats();
    per_cell_ = ceil_div(tensor.data.in_floats(kCell), passes_);
  }

  // Hands a share to a kernel that reads so many cells at each place of the plane.
  void share_with(Plane& plane, Index cells = 1) {
    if (at_ == nullptr) return;
    plane.ahead_per_cell = per_cell_;
    plane.ahead =
        std::exchange(at_, at_ + plane.outer.count * plane.inner.count * cells * per_cell_);
  }

  // The same for a window, which reads `taps` cells at each place, and moves on by `cells`.
  void share_with(Plane& plane, Index cells, Index taps) {
    share_with(plane, cells);
    plane.ahead_per_cell = plane.ahead_per_cell * cells / taps;
  }

 private:
  const float* at_ = nullptr;
  Index passes_;
  Index per_cell_ = 0;
};

}  // namespace tailfuse::cpu
