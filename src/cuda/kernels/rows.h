// Norms and softmaxes in one pass over memory: a team of threads holds a whole row in registers.
#pragma once

#include "cuda/kernels/reduction.h"

namespace tailfuse::cuda {

// The tensor is a grid of `Results` rows, and each row is a box of shape `Terms`. A team is some
// lanes of a warp, or some warps of a block. Where rows lie `kSideBySide`, neighbouring threads
// belong to different teams instead.
template <class Results, class Terms, int kTeam, bool kSideBySide>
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
    for (Long first = Long{ptx::block_index()} * kTeams; first < Results::kCount;
         first += grid_threads() / kTeam)
      body(Row(first + team()));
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
    Total total = own;
    if constexpr (!kSideBySide) total = reduce_lanes<Reducer, 1, least(kTeam, kWarp)>(total);
    if constexpr (kTeam > (kSideBySide ? 1 : kWarp)) total = reduce_warps<Reducer>(total);
    return static_cast<float>(total * static_cast<Total>(factor));
  }

  // For one thread of the team.
  template <class Visit>
  TAILFUSE_INLINE void once(Visit visit) const {
    if (exists_ && member() == 0) visit(start());
  }

 private:
  static constexpr int kTeams = kPlainBlock / kTeam;

  // A team past the last row repeats that row, and stores nothing.
  TAILFUSE_INLINE explicit Row(Long number)
      : result_(Results::point(least(number, Results::kCount - 1))),
        exists_(number < Results::kCount) {}

  static TAILFUSE_INLINE unsigned thread() { return ptx::thread_index(); }
  static TAILFUSE_INLINE unsigned team() {
    return kSideBySide ? thread() % kTeams : thread() / kTeam;
  }
  static TAILFUSE_INLINE unsigned member() {
    return kSideBySide ? thread() / kTeams : thread() % kTeam;
  }
  static TAILFUSE_INLINE bool has(int i) {
    return (i + 1) * kTeam <= Terms::kCount || i * kTeam + member() < Terms::kCount;
  }
  TAILFUSE_INLINE At point(int i) const {
    return Terms::place(result_, Terms::point(has(i) ? i * kTeam + member() : 0));
  }

  // Through shared memory, where two floats hold 48 bits of a total.
  template <class Reducer, class Total>
  static TAILFUSE_INLINE Total reduce_warps(Total total) {
    const unsigned own = kSideBySide ? thread() : thread() / kWarp;
    const auto high = static_cast<float>(total);
    if (kSideBySide || lane_index() == 0) {
      ptx::store_shared<2>(ptx::shared_base() + 8 * own,
                           {high, finite_or_zero(static_cast<float>(total - high))});
    }
    ptx::sync_block();
    const auto total_of = [](unsigned number) {
      const unsigned from = ptx::shared_base() + 8 * number;
      return Total{ptx::load_shared(from)} + ptx::load_shared(from + 4);
    };
    if constexpr (kSideBySide) {
      total = total_of(team());
      TAILFUSE_UNROLL
      for (int i = 1; i < kTeam; ++i)
        total = Reducer::combine(total, total_of(i * kTeams + team()));
    } else {
      constexpr int kWarps = kTeam / kWarp;
      total = reduce_lanes<Reducer, 1, kWarps>(total_of(team() * kWarps + lane_index() % kWarps));
    }
    ptx::sync_block();
    return total;
  }

  At result_;
  bool exists_;
};

TAILFUSE_INLINE Real square(Real x) { return x * x; }

}  // namespace tailfuse::cuda
