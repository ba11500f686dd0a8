// Scales and screens the weights of paired products as it packs them. Unless they are frozen, that
// happens in every call, and takes as long as their products with a few dozen rows.
#pragma once

#include "cpu/contraction/paired/scaling.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

inline int share_squares(float* shares, const float* slab, Index terms) {
  const auto square = [=](Index k, Index v) __attribute__((always_inline)) {
    const Vec w = Vec::load(slab + k * kCell + v * kWidth);
    return w * w;
  };
  Vec inverses[kVecsPerCell];
  int columns = 0;
  for (int v = 0; v < kVecsPerCell; ++v) {
    Vec parts[4] = {0.0f, 0.0f, 0.0f, 0.0f};
    for (Index k = 0; k < terms; k += 4)
      unrolled<4>([&](auto j)
                      __attribute__((always_inline)) { parts[j] = square(k + j, v) + parts[j]; });
    const Vec total = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    const Mask counts = (total > 1e-25f) & (total < 1e35f);
    inverses[v] = select(counts, 1.0f / total, 0.0f);
    for (int i = 0; i < kWidth; ++i) columns -= counts[i];
  }
  for (Index k = 0; k < terms; k += kWidth) {
    const auto share = [&](int i) __attribute__((always_inline)) {
      Vec sum = square(k + i, 0) * inverses[0];
      for (int v = 1; v < kVecsPerCell; ++v) sum = square(k + i, v) * inverses[v] + sum;
      return sum;
    };
    lane_totals<kWidth>(share, 0).store(shares + k);
  }
  return columns;
}

// Sizes between 1/2 and 2 keep a factor of 1, as a sample tells no more.
inline void choose_factors(float* of_input, float* of_weights, const TermSquares& squares) {
  for_each_vector(squares.terms, [&](Index cell, Index lane,
                                     Vec signs) __attribute__((always_inline)) {
    const Index k = cell * kCell + lane;
    Vec square = 0.0f;
    for (Index i = 0; i < squares.count; ++i)
      square = square + Vec::load(squares.rows + i * squares.terms + k);
    square = square * squares.scale;
    const Vec size = square_root(select(square < math::infinity(), larger(square, 1e-24f), 1.0f));
    const Vec factor =
        Vec::from_bits(to_bits(select(size < 1.0f, size + size, size)) & 0x7F800000U);
    (factor * signs).store(of_input + k);
    (inverse_of(factor) * signs).store(of_weights + k);
  });
}

// Of a vector of columns, times their factors.
struct ColumnSums {
  Vec squares[4] = {0.0f, 0.0f, 0.0f, 0.0f};
  Vec corrections[2] = {0.0f, 0.0f};
  Vec product_squares[2] = {0.0f, 0.0f};
};

// Each of the two loops over the terms fetches half of the lines.
TAILFUSE_INLINE void fetch_lines(const PanelPacking& task, Index first) {
  const Columns& next = task.next;
  if (next.first == nullptr) return;
  const Index per_line = next.per_term == 1 ? next.per_column : next.per_term;
  const float* line = next.first + (first & -kCell) * next.per_term + (first & 8) * per_line;
  const float* const panel = task.next_head + first * kCell;
  unrolled<kCell / 2>([&](auto i) __attribute__((always_inline)) {
    __builtin_prefetch(line + kCell - 1, 0, 2);
    __builtin_prefetch(panel + i * kCell, 1, 2);
    step_on(line, per_line);
  });
}

// Stores a cell of terms times their factors, for vector kV of the sums.
template <int kV, bool kTransposes>
TAILFUSE_INLINE void add_cell(ColumnSums& sums, float* to, const float* from, Index pitch,
                              const float* factors) {
  constexpr int kTerms = kTransposes ? kSquareRows : 4;
  unrolled<kCell / kTerms>([&](auto part) __attribute__((always_inline)) {
    constexpr int kFirst = part * kTerms;
    Vec w[kTerms];
    if constexpr (kTransposes) {
      transpose_square<kWidth, kTerms>(w, 1, from + kFirst, pitch,
                                       [](Vec* term, Floats lanes)
                                           __attribute__((always_inline)) { *term = lanes; });
    } else {
      unrolled<kTerms>([&](auto k) __attribute__((always_inline)) {
        w[k] = Vec::load(from);
        step_on(from, pitch);
      });
    }
    unrolled<kTerms>([&](auto k) __attribute__((always_inline)) {
      w[k] = w[k] * factors[kFirst + k];
      w[k].store(to + Index{kFirst + k} * kCell);
      sums.squares[k % 4] = w[k] * w[k] + sums.squares[k % 4];
      if constexpr (k % 2 == 1 && is_paired(kWidth, kV, (kFirst + k) / 2)) {
        constexpr int kSum = k / 2 % 2;
        const Vec product = w[k - 1] * w[k];
        sums.corrections[kSum] = sums.corrections[kSum] - product;
        sums.product_squares[kSum] = product * product + sums.product_squares[kSum];
      }
    });
  });
}

template <int kV, bool kTransposes>
ColumnSums copy_columns(float* to, const PanelPacking& task) {
  const auto [from, per_column, per_term] = task.from;
  const float* const factors = task.factors;
  const Index terms = task.terms;
  ColumnSums sums;
  alignas(64) float last[kCell * kCell];
  for (Index k = 0; k < terms; k += kCell) {
    fetch_lines(task, k / 2);
    const float* cell = from + k * per_term;
    Index pitch = kTransposes ? per_column : per_term;
    if (!kTransposes && terms - k < kCell) {
      for (Index i = 0; i < kCell; ++i)
        (k + i < terms ? Vec::load(cell + i * pitch) : Vec(0.0f)).store(last + i * kCell);
      cell = last;
      pitch = kCell;
    }
    add_cell<kV, kTransposes>(sums, to + k * kCell, cell, pitch, factors + k);
  }
  return sums;
}

// Multiplies the columns by `inverse`. Returns which have at most one zero, and few that are tiny.
TAILFUSE_INLINE Mask scale_columns(float* weights, const PanelPacking& task, Vec inverse,
                                   Vec tiny) {
  const Index terms = task.terms;
  Mask tiny_ones[2] = {};
  Vec least[2] = {1.0f, 1.0f};
  const auto scale = [&](Index k, int turn) __attribute__((always_inline)) {
    const Vec w = Vec::load(weights + k * kCell) * inverse;
    w.store(weights + k * kCell);
    tiny_ones[turn] = math::abs(w) < tiny ? tiny_ones[turn] + 1 : tiny_ones[turn];
    least[turn] = smaller(math::abs(w), least[turn]);
  };
  Index k = 0;
  for (const Index half = (terms + kCell - 1) / kCell * (kCell / 2); k + kCell <= terms;
       k += kCell) {
    fetch_lines(task, half + k / 2);
    unrolled<kCell>([&](auto i) __attribute__((always_inline)) { scale(k + i, i % 2); });
  }
  for (; k < terms; ++k) scale(k, 0);
  Mask zeros{};  // They count downwards.
  if (!holds_everywhere(smaller(least[0], least[1]) > 0.0f)) {
    for (k = 0; k < terms; ++k) zeros += Vec::load(weights + k * kCell) == 0.0f;
  }
  return (tiny_ones[0] + tiny_ones[1] <= static_cast<int>(terms / 8 + 4)) & (-zeros <= 1);
}

// The columns of vector `v` of the sums. Returns which pass the screen.
TAILFUSE_INLINE Mask pack_columns(float* head, const PanelPacking& task, bool is_second) {
  float* const weights = head + kHeadFloats;
  const Index terms = task.terms;
  const ColumnSums sums =
      (task.from.per_column == 1
           ? (is_second ? copy_columns<1, false> : copy_columns<0, false>)
           : (is_second ? copy_columns<1, true> : copy_columns<0, true>))(weights, task);
  const Vec squares = (sums.squares[0] + sums.squares[1]) + (sums.squares[2] + sums.squares[3]);
  Vec correction = sums.corrections[0] + sums.corrections[1];
  Mask passes = has_small_products(
      larger(correction * correction, sums.product_squares[0] + sums.product_squares[1]), squares,
      terms);
  Vec scale = scale_for(squares, terms);
  Vec inverse = inverse_of(scale);
  correction = correction * inverse;
  const Vec tiny = square_root(squares * (1 / static_cast<float>(terms))) * inverse * kTinyRatio;

  const Mask is_usual = is_measurable(squares);
  for (int i = 0; !holds_everywhere(is_usual) && i < kWidth; ++i) {
    if (is_usual[i] != 0) continue;
    for (Index k = 0; k < terms; ++k)
      weights[k * kCell + i] =
          load_raw<float>(task.from.first + i * task.from.per_column + k * task.from.per_term);
    scale.raw[i] = rescale(weights + i, kCell, task.factors, terms);
    inverse.raw[i] = 1;
    correction.raw[i] = 0;
    passes[i] = scale.raw[i] == 0 ? -1 : 0;
  }
  scale.store(head + offsetof(PanelHead, scales) / sizeof(float));
  correction.store(head + offsetof(PanelHead, corrections) / sizeof(float));
  return passes & (scale_columns(weights, task, inverse, tiny) | ~is_usual);
}

inline void pack_panel(float* head, const PanelPacking& shared) {
  PanelPacking task = shared;
  Mask passes = ~Mask{};
  for (int lane = 0; lane < kCell; lane += kWidth) {
    passes &= pack_columns(head + lane, task, (task.slab * kCell + lane) / kWidth % 2 == 1);
    task.from.first += kWidth * task.from.per_column;
    task.next = {};
  }
  head[offsetof(PanelHead, failures) / sizeof(float)] = holds_everywhere(passes) ? 0 : 1;
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
