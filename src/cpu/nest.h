// Loop nests of any depth, cut into the planes that kernels run.
#pragma once

#include "base/sizes.h"
#include "cpu/kernels/kernels.h"

namespace tailfuse::cpu {

class Nest {
 public:
  // Adds a loop inside the others, merged with the last where the two are evenly spaced.
  void push(const Loop& loop) {
    if (loop.count == 1) return;
    if (depth_ > 0 && continues(loops_[depth_ - 1], loop)) {
      loops_[depth_ - 1] = {loops_[depth_ - 1].count * loop.count, loop.stride};
    } else {
      loops_[depth_++] = loop;
    }
  }

  // Calls kernel(plane) with the two innermost loops, for each turn of the others.
  template <class Kernel>
  void run(float* out, std::array<const float*, 3> in, Kernel kernel) const {
    descend(0,
            {.out = out,
             .in = in,
             .outer = depth_ > 1 ? loops_[depth_ - 2] : Loop{},
             .inner = depth_ > 0 ? loops_[depth_ - 1] : Loop{}},
            kernel);
  }

  // Copies floats, with the loops in whichever order is fastest.
  void copy(const Kernels& kernels, float* out, const float* in) const;

 private:
  static bool continues(const Loop& outer, const Loop& inner) {
    for (int i = 0; i < length(inner.stride); ++i) {
      if (outer.stride[i] != inner.stride[i] * inner.count) return false;
    }
    return true;
  }

  template <class Kernel>
  void descend(int level, const Plane& plane, Kernel& kernel) const {
    if (level + 2 >= depth_) return kernel(plane);
    const Loop& loop = loops_[level];
    Plane turn = plane;
    for (Index i = 0; i < loop.count; ++i) {
      turn.out = plane.out + i * loop.stride[0];
      for (int operand = 0; operand < length(plane.in); ++operand) {
        turn.in[operand] = plane.in[operand] + i * loop.stride[operand + 1];
      }
      descend(level + 1, turn, kernel);
    }
  }

  std::array<Loop, kMaxRank + 1> loops_;
  int depth_ = 0;
};

}  // namespace tailfuse::cpu
