// Norms and softmaxes in one pass over memory: a team of threads holds a whole row in registers.
#pragma once

#include "cuda/kernels/reduction.h"

namespace tailfuse::cuda {

// The tensor is a grid of `Results` rows, and each row is a box of shape `Terms`. A team is some
// lanes of a warp, or some warps of a block.
template <class Results, class Terms, int kTeam>
class Row {
 public:
  static constexpr int kHeld = blocks_of(Terms::kCount, kTeam);
  using At = Point<Terms::kRank>;

  struct Values {
    Real of[kHeld];
  };

  // Every thread of a block makes every round, so that all of them meet in each reduction.
  template <class Body>
  static TAILFUSE_INLINE void for_each(Body body) {
    constexpr int kTeams = kPlainBlock / kTeam;
    for (Long first = Long{ptx::block_index()} * kTeams; first < Results::kCount;
         first += grid_threads() / kTeam)
      body(Row(first + ptx::thread_index() / kTeam));
  }

  // The row's first element.
  TAILFUSE_INLINE At start() const { return Terms::place(result_, At{}); }

  // Each of the following takes a function of an element's point and of its number in Values.

  template <class Value>
  TAILFUSE_INLINE Values hold(Value value) const {
    Values values;
    TAILFUSE_UNROLL
    for (int i = 0; i < kHeld; ++i) values.of[i] = value(point(i), i);
    return values;
  }

  template <class Visit>
  TAILFUSE_INLINE void visit(Visit visit) const {
    TAILFUSE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      if (exists_ && has(i)) visit(point(i), i);
    }
  }

  // A thread's own terms are reduced as `Own`, and the threads' totals in the reduction's own type.
  template <class Reducer, class Own, class Term>
  TAILFUSE_INLINE Real reduce(double factor, Term term) const {
    Own own = Reducer::identity();
    TAILFUSE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      if (has(i)) own = Reducer::combine(own, Own{term(point(i), i).value});
    }
    using Total = typename Reducer::Total;
    Total total = reduce_lanes<Reducer, 1, least(kTeam, kWarp)>(Total{own});
    if constexpr (kTeam > kWarp) total = reduce_warps<Reducer>(total);
    return static_cast<float>(total * static_cast<Total>(factor));
  }

  // For one thread of the team.
  template <class Visit>
  TAILFUSE_INLINE void once(Visit visit) const {
    if (exists_ && member() == 0) visit(start());
  }

 private:
  // A team past the last row repeats that row, and stores nothing.
  TAILFUSE_INLINE explicit Row(Long number)
      : result_(Results::point(least(number, Results::kCount - 1))),
        exists_(number < Results::kCount) {}

  static TAILFUSE_INLINE unsigned member() {
    return static_cast<unsigned>(ptx::thread_index()) % kTeam;
  }
  static TAILFUSE_INLINE bool has(int i) {
    return (i + 1) * kTeam <= Terms::kCount || i * kTeam + member() < Terms::kCount;
  }
  TAILFUSE_INLINE At point(int i) const {
    return Terms::place(result_, Terms::point(has(i) ? i * kTeam + member() : 0));
  }

  // Two floats hold 48 bits of a warp's total.
  template <class Reducer, class Total>
  static TAILFUSE_INLINE Total reduce_warps(Total total) {
    constexpr int kWarps = kTeam / kWarp;
    const unsigned warp = ptx::thread_index() / kWarp;
    const auto high = static_cast<float>(total);
    if (lane_index() == 0) {
      ptx::store_shared<2>(ptx::shared_base() + 8 * warp,
                           {high, finite_or_zero(static_cast<float>(total - high))});
    }
    ptx::sync_block();
    const unsigned from = ptx::shared_base() + 8 * (warp / kWarps * kWarps + lane_index() % kWarps);
    total = Total{ptx::load_shared(from)} + ptx::load_shared(from + 4);
    ptx::sync_block();
    return reduce_lanes<Reducer, 1, kWarps>(total);
  }

  At result_;
  bool exists_;
};

TAILFUSE_INLINE Real square(Real x) { return x * x; }

}  // namespace tailfuse::cuda
