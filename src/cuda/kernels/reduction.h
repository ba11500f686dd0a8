// Reductions of tensors in memory, and of the partial results of tiles. The order of every sum
// follows from the shapes alone, so results repeat exactly.
#pragma once

#include "cuda/kernels/generic.h"

namespace tailfuse::cuda {

// Calls finish(r, reduction of term(r, i) for all i) for each result r. `kTeam` lanes share one.
template <class Reducer, Long kResults, Long kTerms, int kTeam, class Term, class Finish>
TAILFUSE_INLINE void reduce_each(Term term, Finish finish) {
  using Total = typename Reducer::Total;
  const int member = ptx::thread_index() % kTeam;
  for (Long r = grid_thread() / kTeam; r < kResults; r += grid_threads() / kTeam) {
    Total total = Reducer::identity();
    for (Long i = member; i < kTerms; i += kTeam)
      total = Reducer::combine(total, static_cast<Total>(term(r, i)));
    total = reduce_lanes<Reducer, 1, kTeam>(total);
    if (member == 0) finish(r, total);
  }
}

// The input is a grid of `Results` boxes of shape `Terms`. With few results, a first launch reduces
// `kParts` parts of each box into slot `kPartsSlot`.
template <class Reducer, class Results, class Terms, int kTeam, Long kParts, int kPartsSlot>
struct Reduction {
  using Total = typename Reducer::Total;

  template <class Term>
  static TAILFUSE_INLINE void reduce_parts(const Arguments& args, Term term) {
    constexpr Long kShare = blocks_of(Terms::kCount, kParts);
    reduce_each<Reducer, Results::kCount * kParts, kShare, kTeam>(
        [&](Long r, Long i) -> Total {
          const Long position = r / Results::kCount * kShare + i;
          if (position >= Terms::kCount) return Reducer::identity();
          return term(input_point(r % Results::kCount, position));
        },
        [&](Long r, Total total) { ptx::store(slot<Total>(args, kPartsSlot) + r, total); });
  }

  // Calls finish(point, total * factor). A group's result goes to its `kCopies` channels.
  template <Long kCopies, class Term, class Finish>
  static TAILFUSE_INLINE void run(const Arguments& args, double factor, Term term, Finish finish) {
    const auto spread = [&](Long r, Total total) {
      auto point = Results::point(r);
      const Real result = static_cast<float>(total * factor);
      if constexpr (kCopies == 1) {
        finish(point, result);
      } else {
        point.at[1] *= kCopies;
        for (Long i = 0; i < kCopies; ++i, ++point.at[1]) finish(point, result);
      }
    };
    if constexpr (kParts == 1) {
      reduce_each<Reducer, Results::kCount, Terms::kCount, kTeam>(
          [&](Long r, Long i) { return term(input_point(r, i)); }, spread);
    } else {
      const Total* const parts = slot<Total>(args, kPartsSlot);
      reduce_each<Reducer, Results::kCount, kParts, kWarp>(
          [&](Long r, Long i) { return ptx::load(parts + i * Results::kCount + r); }, spread);
    }
  }

 private:
  static TAILFUSE_INLINE auto input_point(Long result, Long term) {
    return Terms::place(Results::point(result), Terms::point(term));
  }
};

TAILFUSE_INLINE double squared_distance(Real x, Real centre) {
  const double distance = double{x.value} - centre.value;
  return distance * distance;
}

TAILFUSE_INLINE float exp_about(Real x, Real centre) {
  return ops::exp(x - finite_or_zero(centre.value)).value;
}

// How many elements of the tile at `tile` lie inside the tensor.
template <Layout kLayout, int kSpatial, int kRank>
TAILFUSE_INLINE double tile_elements(const Point<kRank>& tile) {
  const auto inside = [&](int axis, Long extent, Long size) {
    return axis < kSpatial ? least(size, extent - tile.from_end(axis) * size) : 1;
  };
  constexpr int kColumns = kLayout.columns();
  return static_cast<double>(inside(2, kLayout.extent.d, kLayout.depth) *
                             inside(1, kLayout.extent.h, kLayout.rows) *
                             inside(0, kLayout.extent.w, kColumns));
}

// These move a tile's sum from the tile's own centre to that of the whole.
TAILFUSE_INLINE double moved_squares(Real sum, Real own, Real centre, double elements) {
  return sum.value + elements * squared_distance(own, centre);
}

TAILFUSE_INLINE float moved_exps(Real sum, Real own, Real centre) {
  return sum.value == 0 ? 0 : sum.value * exp_about(finite_or_zero(own.value), centre);
}

}  // namespace tailfuse::cuda
