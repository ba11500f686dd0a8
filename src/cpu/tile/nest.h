// Loop nests of any depth, cut into the planes that kernels run.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/tile/address.h"

namespace tailfuse::cpu {

class Nest {
 public:
  // A tile makes a dozen nests, so the unused levels are neither cleared nor copied.
  Nest() {}  // NOLINT(modernize-use-equals-default): the union needs a constructor of our own.
  Nest(const Nest& other) : depth_(other.depth_) {
    for (int level = 0; level < depth_; ++level) loops_[level] = other.loops_[level];
  }
  Nest& operator=(const Nest&) = delete;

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
  template <class In = float, class Out, class Kernel>
  void run(Out* out, std::array<const std::type_identity_t<In>*, 3> in, Kernel kernel) const {
    const PlaneOf<Out, In> plane{out, in, depth_ > 1 ? loops_[depth_ - 2] : kOnce,
                                 depth_ > 0 ? loops_[depth_ - 1] : kOnce};
    if (depth_ <= 2) return kernel(plane);
    descend(0, plane, kernel);
  }

  // The same loops, sorted so that one side's memory is walked from low addresses to high.
  Nest in_order_of(int side) const;

  // Copies elements, with the loops in whichever order is fastest. One side at least has floats.
  void copy(const Kernels& kernels, Address out, Address in, bool streams = false) const;
  // As Moves::move_rows, with the loops in their own order.
  void move_rows(const Kernels& kernels, Address out, Address in, const RowMove& task) const;

 private:
  static constexpr Loop kOnce{};

  static bool continues(const Loop& outer, const Loop& inner) {
    for (int i = 0; i < length(inner.stride); ++i) {
      if (outer.stride[i] != inner.stride[i] * inner.count) return false;
    }
    return true;
  }

  template <class Out, class In, class Kernel>
  void descend(int level, const PlaneOf<Out, In>& plane, Kernel& kernel) const {
    if (level + 2 >= depth_) return kernel(plane);
    const Loop& loop = loops_[level];
    PlaneOf<Out, In> turn = plane;
    for (Index i = 0; i < loop.count; ++i) {
      turn.out = plane.out + i * loop.stride[0];
      for (int operand = 0; operand < length(plane.in); ++operand) {
        turn.in[operand] = plane.in[operand] + i * loop.stride[operand + 1];
      }
      descend(level + 1, turn, kernel);
    }
  }

  union {
    std::array<Loop, kMaxRank + 2> loops_;
  };
  int depth_ = 0;
};

inline void copy_row(const Kernels& kernels, float* out, Address in, Index count) {
  in.with_type(
      [&]<class From>(From* from) { kernels.moves<float, From>().copy_row(out, from, count); });
}

}  // namespace tailfuse::cpu
