// Visits the elements of several tensors of one shape, in runs along the innermost axis.
#pragma once

#include "base/parallel.h"
#include "cpu/routine/routine.h"

namespace tailfuse::cpu {

class Walk {
 public:
  static constexpr int kMostTensors = 2 + kMaxRank;
  using Offsets = std::array<Index, kMostTensors>;

  enum class Order : std::uint8_t { of_first_tensor, row_major };

  Walk() = default;
  Walk(const Shape& shape, std::span<const Axes> strides, Order order = Order::of_first_tensor);

  // From one element of a run to the next.
  Index step(int tensor) const { return levels_[0].strides[tensor]; }

  // Calls body(offsets, count) for each run. An element is as much work as `weight` plain ones.
  template <class Body>
  void run(int threads, const Body& body, Index weight = 1) const {
    // Even heavy elements should make long runs in memory, if there are enough for all threads.
    const Index least =
        std::abs(step(0)) == 1 ? std::clamp<Index>(count_ / threads / 256 * 64, 4, 2048) : 4;
    const Index each = std::max(kElementsPerTask / weight, least);
    parallel_for(ceil_div(count_, each), threads, [&](Index task, int) {
      visit(task * each, std::min(count_, (task + 1) * each), body);
    });
  }

  // The same on this thread, in order.
  template <class Body>
  void run_in_order(const Body& body) const {
    visit(0, count_, body);
  }

 private:
  struct Level {
    Index extent = 1;
    Offsets strides{};
  };

  template <class Body>
  void visit(Index begin, Index end, const Body& body) const {
    std::array<Index, kMaxRank> index{};
    Offsets at{};
    const auto move = [&](int level, Index by) {
      index[level] += by;
      for (int t = 0; t < tensors_; ++t) at[t] += by * levels_[level].strides[t];
    };
    Index rest = begin;
    for (int level = 0; rest > 0; rest /= levels_[level++].extent)
      move(level, rest % levels_[level].extent);
    while (begin < end) {
      const Index count = std::min(levels_[0].extent - index[0], end - begin);
      body(at, count);
      begin += count;
      for (int level = 1; begin < end; ++level) {
        move(level - 1, -index[level - 1]);
        move(level, 1);
        if (index[level] < levels_[level].extent) break;
      }
    }
  }

  std::array<Level, kMaxRank> levels_{};  // From the inside out.
  int tensors_ = 0;
  Index count_ = 0;
};

}  // namespace tailfuse::cpu
