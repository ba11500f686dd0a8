#include "cpu/tile/nest.h"

#include <cstdlib>

namespace tailfuse::cpu {

template <class Visit>
static void with_types(Address out, Address in, Visit visit) {
  if (out.holds_floats()) return in.with_type([&](auto* from) { visit(out.floats(), from); });
  out.with_type([&](auto* to) { visit(to, in.floats()); });
}

Nest Nest::in_order_of(int side) const {
  Nest sorted = *this;
  const auto stride = [&](int level) { return std::abs(sorted.loops_[level].stride[side]); };
  for (int i = 1; i < depth_; ++i) {
    for (int j = i; j > 0 && stride(j - 1) < stride(j); --j)
      std::swap(sorted.loops_[j - 1], sorted.loops_[j]);
  }
  Nest merged;
  for (int level = 0; level < depth_; ++level) merged.push(sorted.loops_[level]);
  return merged;
}

void Nest::move_rows(const Kernels& kernels, Address out, Address in, const RowMove& task) const {
  with_types(out, in, [&]<class To, class From>(To* to, From* from) {
    run<From>(to, {from},
              [&](const auto& plane) { kernels.moves<To, From>().move_rows(plane, task); });
  });
}

void Nest::copy(const Kernels& kernels, Address out, Address in, bool streams) const {
  // The side that spans more is the tensor in memory: walk it in its own order.
  std::array<Index, 2> span{};
  for (int level = 0; level < depth_; ++level) {
    for (const int side : {0, 1})
      span[side] += std::abs(loops_[level].stride[side]) * (loops_[level].count - 1);
  }
  Nest merged = in_order_of(span[0] > span[1] ? 0 : 1);

  // The kernel wants the source's contiguous loop innermost, and the result's inside even that.
  const auto end = merged.loops_.begin() + merged.depth_;
  for (const int side : {1, 0}) {
    const auto contiguous = std::find_if(merged.loops_.begin(), end,
                                         [&](const Loop& loop) { return loop.stride[side] == 1; });
    if (contiguous != end) std::rotate(contiguous, contiguous + 1, end);
  }
  with_types(out, in, [&]<class To, class From>(To* to, From* from) {
    const Moves<To, From>& moves = kernels.moves<To, From>();
    merged.run<From>(to, {from}, streams ? moves.copy_streaming : moves.copy);
  });
}

}  // namespace tailfuse::cpu
