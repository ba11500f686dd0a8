// Reductions and windows: across cells, and across the lanes of a position.
#pragma once

#include "cpu/kernels/vec.h"
#include "math/pointwise.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

template <Reduction kReduction>
class Combiner {
 public:
  static constexpr bool kCentred =
      kReduction == Reduction::sum_squares || kReduction == Reduction::sum_exp;
  static constexpr bool kWide = kCentred || kReduction == Reduction::sum;
  static constexpr float kIdentity = kReduction == Reduction::max   ? -math::kInfinity
                                     : kReduction == Reduction::min ? math::kInfinity
                                                                    : 0.0f;

  // It sets only what this reduction uses.
  TAILFUSE_INLINE void start(Vec centre) {
    if constexpr (kReduction == Reduction::sum_exp)
      centre = select(math::abs(centre) == math::kInfinity, 0.0f, centre);
    if constexpr (kCentred) centre_ = centre;
    if constexpr (kWide) {
      wide_ = {};
    } else {
      narrow_ = kIdentity;
    }
  }

  TAILFUSE_INLINE Vec term(const float* from) const {
    const Vec x = Vec::load(from);
    if constexpr (kReduction == Reduction::sum_squares) return (x - centre_) * (x - centre_);
    if constexpr (kReduction == Reduction::sum_exp) return math::exp(x - centre_);
    return x;
  }

  TAILFUSE_INLINE static Vec pair(Vec a, Vec b) {
    if constexpr (kReduction == Reduction::max) return math::ops::maximum(a, b);
    if constexpr (kReduction == Reduction::min) return math::ops::minimum(a, b);
    return a + b;
  }

  TAILFUSE_INLINE void add(Vec x) {
    if constexpr (kWide) {
      wide_.add(x);
    } else {
      narrow_ = pair(x, narrow_);
    }
  }

  // They meet in float32 first. That is cheap, and still exact for a constant row.
  TAILFUSE_INLINE void add_four(Vec a, Vec b, Vec c, Vec d) {
    if constexpr (kReduction == Reduction::max) {
      narrow_ = with_nans_of(a, b, c, d, larger(larger(larger(a, b), larger(c, d)), narrow_));
    } else if constexpr (kReduction == Reduction::min) {
      narrow_ = with_nans_of(a, b, c, d, smaller(smaller(smaller(a, b), smaller(c, d)), narrow_));
    } else {
      add((a + b) + (c + d));
    }
  }

  TAILFUSE_INLINE Vec each_lane(double scale) const {
    if constexpr (kWide) return wide_.times(scale);
    return kReduction == Reduction::short_sum ? narrow_ * static_cast<float>(scale) : narrow_;
  }

  TAILFUSE_INLINE Vec all_lanes(double scale) const {
    if constexpr (kWide) return static_cast<float>(wide_.total() * scale);
    return across(narrow_);
  }

  TAILFUSE_INLINE static Vec across(Vec x) {
    return butterfly<kWidth / 2>(x, std::make_integer_sequence<int, kWidth>{});
  }

 private:
  template <int kDistance, int... kLane>
  TAILFUSE_INLINE static Vec butterfly(Vec x, std::integer_sequence<int, kLane...> lanes) {
    x = pair(x, __builtin_shufflevector(x.raw, x.raw, (kLane ^ kDistance)...));
    if constexpr (kDistance > 1) return butterfly<kDistance / 2>(x, lanes);
    return x;
  }

  Vec centre_;
  Vec narrow_;
  WideSum wide_;
};

// So many neighbouring results at a time. With several, it reads a few rows of a tensor in order,
// where one would go down a column. The sums are the same.
template <Reduction kReduction, int kMostColumns>
void reduce_columns(const Plane plane, const CellReduction task) {
  using C = Combiner<kReduction>;
  Ahead ahead(plane);
  for (Index row = 0; row < plane.outer.count; ++row) {
    for (Index first = 0; first < plane.inner.count; first += kMostColumns) {
      const Index left = plane.inner.count - first;
      const Index columns = kMostColumns == 1 || left > kMostColumns ? kMostColumns : left;
      C combiners[kMostColumns][kVecsPerCell];
      // Calls body(combiner, offset), where offset(i) is that of its vector in operand i.
      const auto each_vec = [&](auto body) __attribute__((always_inline)) {
        for (Index column = 0; column < columns; ++column) {
          TAILFUSE_UNROLL
          for (int v = 0; v < kVecsPerCell; ++v) {
            body(
                combiners[column][v],
                [&](int i) __attribute__((always_inline)) {
                  return row * plane.outer.stride[i] + (first + column) * plane.inner.stride[i] +
                         Index{v} * kWidth;
                },
                v);
          }
        }
      };
      each_vec([&](C& c, auto at, int) __attribute__((always_inline)) {
        c.start(C::kCentred ? Vec::load(plane.in[1] + at(2)) : 0.0f);
      });
      const Index* offset = task.offsets;
      for (Index fours = task.count / 4; fours > 0; --fours, offset += 4) {
        const Index apart[4] = {offset[0], offset[1], offset[2], offset[3]};
        const Index to_next = fours > 1 ? offset[4] - offset[0]
                                        : task.offsets[0] - offset[0] + Index{kMostColumns} * kCell;
        each_vec([&](C& c, auto at, int v) __attribute__((always_inline)) {
          if (v == 0) ahead.pass<4>();
          const float* x = plane.in[0] + at(1);
          for (int i = 0; kMostColumns > 1 && v == 0 && i < 4; ++i)
            __builtin_prefetch(x + apart[i] + to_next);
          c.add_four(c.term(x + apart[0]), c.term(x + apart[1]), c.term(x + apart[2]),
                     c.term(x + apart[3]));
        });
      }
      for (; offset != task.offsets + task.count; ++offset) {
        each_vec([&](C& c, auto at, int v) __attribute__((always_inline)) {
          if (v == 0) ahead.pass<1>();
          c.add(c.term(plane.in[0] + at(1) + *offset));
        });
      }
      each_vec([&](C& c, auto at, int) __attribute__((always_inline)) {
        c.each_lane(task.scale).store(plane.out + at(0));
      });
    }
  }
}

template <Reduction kReduction>
void reduce_cells_by(const Plane& plane, const CellReduction& task) {
  constexpr int kColumns = 32;
  const bool has_long_rows = plane.inner.stride[1] == kCell && plane.inner.count >= kColumns / 2;
  if (has_long_rows && task.count > 12) return reduce_columns<kReduction, kColumns>(plane, task);
  reduce_columns<kReduction, 1>(plane, task);
}

// The same for the commonest windows, whose offsets fit in registers.
template <Reduction kReduction, int kCount>
void reduce_few(const Plane plane, const CellReduction& task) {
  using C = Combiner<kReduction>;
  Index offsets[kCount];
  TAILFUSE_UNROLL
  for (int i = 0; i < kCount; ++i) offsets[i] = task.offsets[i];
  const Vec scale = static_cast<float>(task.scale);
  for (Index row = 0; row < plane.outer.count; ++row) {
    float* out = plane.out + row * plane.outer.stride[0];
    const float* in = plane.in[0] + row * plane.outer.stride[1];
    for (Index left = plane.inner.count; left > 0; --left) {
      TAILFUSE_UNROLL
      for (int lane = 0; lane < kCell; lane += kWidth) {
        const auto two = [&](int i) {
          return C::pair(Vec::load(in + lane + offsets[i]), Vec::load(in + lane + offsets[i + 1]));
        };
        Vec all = two(0);
        if constexpr (kCount == 4) all = C::pair(all, two(2));
        (kReduction == Reduction::short_sum ? all * scale : all).store(out + lane);
      }
      out += plane.inner.stride[0];
      in += plane.inner.stride[1];
    }
  }
}

template <Reduction kReduction>
void reduce_window(const Plane& plane, const CellReduction& task) {
  if (task.count == 2) return reduce_few<kReduction, 2>(plane, task);
  if (task.count == 4) return reduce_few<kReduction, 4>(plane, task);
  reduce_cells_by<kReduction>(plane, task);
}

inline void reduce_cells(const Plane& plane, const CellReduction& task) {
  // clang-format off
  switch (task.reduction) {
    case Reduction::sum:         return reduce_cells_by<Reduction::sum>(plane, task);
    case Reduction::short_sum:   return reduce_window<Reduction::short_sum>(plane, task);
    case Reduction::max:         return reduce_window<Reduction::max>(plane, task);
    case Reduction::min:         return reduce_window<Reduction::min>(plane, task);
    case Reduction::sum_squares: return reduce_cells_by<Reduction::sum_squares>(plane, task);
    case Reduction::sum_exp:     return reduce_cells_by<Reduction::sum_exp>(plane, task);
  }
  // clang-format on
}

TAILFUSE_INLINE void sum_position(float* out, const float* in, const LaneReduction& task) {
  constexpr int kCellBits = 4;
  static_assert(1 << kCellBits == kCell);
  const auto offset = [](Index lane, Index per_slab) {
    return (lane >> kCellBits) * per_slab + (lane & (kCell - 1));
  };
  for (Index begin = 0; begin < task.lanes; begin += task.group) {
    const Index end = begin + task.group;
    const Index first = begin & -kWidth;
    WideSum sum{};
    for (Index lane = first; lane < end; lane += kWidth) {
      Vec x = Vec::load(in + offset(lane, task.in_per_slab));
      if (lane < begin || lane + kWidth > end) x = select(lanes_within(lane, begin, end), x, 0.0f);
      sum.add(x);
    }
    const Vec result = static_cast<float>(sum.total() * task.scale);
    // Whole cells are written: the next group overwrites what is its own.
    const Index last = (end + kCell - 1) & -kCell;
    for (Index lane = first; lane < last; lane += kWidth) {
      float* to = out + offset(lane, task.out_per_slab);
      (lane < begin ? select(lanes_within(lane, begin, last), result, Vec::load(to)) : result)
          .store(to);
    }
  }
}

inline void sum_lanes(const Plane plane, const LaneReduction task) {
  for (Index row = 0; row < plane.outer.count; ++row) {
    for (Index column = 0; column < plane.inner.count; ++column) {
      const auto at = [&](int i) {
        return row * plane.outer.stride[i] + column * plane.inner.stride[i];
      };
      sum_position(plane.out + at(0), plane.in[0] + at(1), task);
    }
  }
}

// The same, where all lanes of a position go into one result.
template <Reduction kReduction>
void collapse_lanes(const Plane plane, const LaneReduction task) {
  using C = Combiner<kReduction>;
  constexpr int kSlabsAtOnce = 4 / kVecsPerCell;
  Ahead ahead(plane);
  const Index whole = task.lanes / kCell;
  const Index rest = task.lanes % kCell;
  Mask in_rest[kVecsPerCell];
  for (int v = 0; v < kVecsPerCell; ++v) in_rest[v] = lanes_within(Index{v} * kWidth, 0, rest);
  const auto reduce_cell = [](auto term) __attribute__((always_inline)) {
    if constexpr (kVecsPerCell == 1) return term(0);
    if constexpr (kVecsPerCell == 2) return C::pair(term(0), term(1));
    if constexpr (kVecsPerCell == 4)
      return C::pair(C::pair(term(0), term(1)), C::pair(term(2), term(3)));
  };
  for (Index row = 0; row < plane.outer.count; ++row) {
    for (Index column = 0; column < plane.inner.count; ++column) {
      const auto at = [&](int i) {
        return row * plane.outer.stride[i] + column * plane.inner.stride[i];
      };
      const float* in = plane.in[0] + at(1);
      C combiner;
      combiner.start(C::kCentred ? Vec::load(plane.in[1] + at(2)) : 0.0f);
      const auto term = [&](int v) __attribute__((always_inline)) {
        return combiner.term(in + v / kVecsPerCell * task.in_per_slab +
                             Index{v % kVecsPerCell} * kWidth);
      };
      Index left = whole;
      for (; left >= kSlabsAtOnce; left -= kSlabsAtOnce, in += kSlabsAtOnce * task.in_per_slab) {
        ahead.pass<kSlabsAtOnce>();
        for (Index i = 0; i < kSlabsAtOnce; ++i) __builtin_prefetch(in + kAhead + i * kCell);
        combiner.add_four(term(0), term(1), term(2), term(3));
      }
      for (; left > 0; --left, in += task.in_per_slab) combiner.add(reduce_cell(term));
      for (int v = 0; Index{v} * kWidth < rest; ++v)
        combiner.add(select(in_rest[v], term(v), C::kIdentity));
      const Vec all = combiner.all_lanes(task.scale);
      TAILFUSE_UNROLL
      for (int lane = 0; lane < kCell; lane += kWidth) all.store(plane.out + at(0) + lane);
    }
  }
}

inline void reduce_lanes(const Plane& plane, const LaneReduction& task) {
  if (!task.collapses) return sum_lanes(plane, task);
  // clang-format off
  switch (task.reduction) {
    case Reduction::sum:         return collapse_lanes<Reduction::sum>(plane, task);
    case Reduction::short_sum:   return collapse_lanes<Reduction::short_sum>(plane, task);
    case Reduction::max:         return collapse_lanes<Reduction::max>(plane, task);
    case Reduction::min:         return collapse_lanes<Reduction::min>(plane, task);
    case Reduction::sum_squares: return collapse_lanes<Reduction::sum_squares>(plane, task);
    case Reduction::sum_exp:     return collapse_lanes<Reduction::sum_exp>(plane, task);
  }
  // clang-format on
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
