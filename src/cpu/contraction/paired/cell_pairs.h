// Paired products inside the fast methods, which lay out both operands in cells.
#pragma once

#include "cpu/contraction/paired/multiply_pairs.h"
#include "cpu/contraction/paired/scaling.h"
#include "cpu/kernels/reduce.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

struct Equalised {
  TAILFUSE_INLINE Equalised(Vec squares, Index terms) {
    const Mask is_faint = squares < 1e-36f;
    scale = select(is_faint, 0.0f, scale_for(squares, terms));
    inverse = select(is_faint, 0.0f, inverse_of(scale));
  }

  Vec scale;
  Vec inverse;
};

// Of up to a vector's width of rows, from each one's products of neighbours, which both lanes of a
// pair hold.
TAILFUSE_INLINE void write_notes(float* notes, Index pitch, const Equalised& rows,
                                 const Vec (&products)[kWidth]) {
  unrolled<2>([&](auto v) __attribute__((always_inline)) {
    const Vec shares = by_lane([=](int lane) { return is_paired(kWidth, v, lane / 2) ? -0.5 : 0; });
    const Vec correction = lane_totals<kWidth>(
        [&](int r) __attribute__((always_inline)) { return products[r] * shares; }, 0);
    (correction * rows.inverse * rows.inverse).store(notes + v * pitch);
  });
  rows.scale.store(notes + 2 * pitch);
}

inline void equalise_rows(const CellRows<float>& shared, const RowSource& source) {
  const CellRows<float> to = shared;
  const RowSource from = source;
  for (Index first = 0; first < from.rows; first += kWidth) {
    const Index count = from.rows - first < kWidth ? from.rows - first : kWidth;
    const auto read = [&](Index r, Index cell, Index lane) __attribute__((always_inline)) {
      return Vec::load(from.values + (first + r) * from.per_row + cell * from.per_cell + lane);
    };
    Vec squares[kWidth];
    Vec products[kWidth];
    for (Index r = 0; r < kWidth; ++r) {
      Vec square = 0.0f;
      Vec product = 0.0f;
      for_each_vector(r < count ? from.terms : 0,
                      [&](Index cell, Index lane, Vec signs) __attribute__((always_inline)) {
                        const Vec x = read(r, cell, lane) * signs;
                        square = x * x + square;
                        product = x * swap_neighbours(x) + product;
                      });
      squares[r] = square;
      products[r] = product;
    }
    const Equalised rows(
        lane_totals<kWidth>([&](int r) __attribute__((always_inline)) { return squares[r]; }, 0),
        from.terms);
    write_notes(to.notes + first, to.pitch, rows, products);
    for (Index r = 0; r < count; ++r) {
      float* const out = to.values + (first + r) * kCell;
      const Vec inverse = rows.inverse.raw[r];
      for_each_vector(
          from.terms, [&](Index cell, Index lane, Vec signs) __attribute__((always_inline)) {
            (read(r, cell, lane) * (signs * inverse)).store(out + cell * to.per_cell + lane);
          });
    }
  }
}

// Wide registers hold a whole row while its scale is found.
inline void equalise_sums(const CellRows<float>& shared, const RowSums& given) {
  constexpr int kMostVectors = kMostSummedTerms / kWidth;
  const CellRows<float> to = shared;
  const RowSums sums = given;
  const auto each_vector = [&](auto body) __attribute__((always_inline)) {
    unrolled<kMostVectors>([&](auto i) __attribute__((always_inline)) {
      if (Index{i} * kWidth < sums.terms) body(i);
    });
  };
  Vec totals = 0.0f;
  Vec products[kWidth];
  TAILFUSE_UNROLL
  for (Vec& each : products) each = 0.0f;
  for (Index r = 0; r < sums.rows; ++r) {
    const float* const a = sums.parts[0].data + r * sums.pitch;
    const float* const b = sums.parts[1].data + r * sums.pitch;
    Vec row[kMostVectors];
    Vec squares[2] = {0.0f, 0.0f};
    Vec product = 0.0f;
    TAILFUSE_UNROLL
    for (Vec& each : row) each = 0.0f;
    each_vector([&](auto i) __attribute__((always_inline)) {
      const Vec signs =
          by_lane([=](int lane) { return is_negated(kWidth, i * kWidth + lane) ? -1 : 1; });
      row[i] = Vec::load(a + i * kWidth) * (signs * sums.parts[0].factor) +
               Vec::load(b + i * kWidth) * (signs * sums.parts[1].factor);
      squares[i % 2] = row[i] * row[i] + squares[i % 2];
      product = row[i] * swap_neighbours(row[i]) + product;
    });
    const Vec total = Combiner<Reduction::short_sum>::across(squares[0] + squares[1]);
    const Vec inverse = Equalised(total, sums.terms).inverse;
    float* out = to.values + r * kCell;
    each_vector([&](auto i) __attribute__((always_inline)) {
      (row[i] * inverse).store(out + i % kVecsPerCell * kWidth);
      if ((i + 1) % kVecsPerCell == 0) step_on(out, to.per_cell);
    });
    const Index lane = r % kWidth;
    totals = select(lanes_within(0, lane, lane + 1), total, totals);
    products[lane] = product;
    if (lane + 1 == kWidth || r + 1 == sums.rows)
      write_notes(to.notes + r - lane, to.pitch, {totals, sums.terms}, products);
  }
}

inline void equalise_columns(float* slab, const float* values, Index terms, Index number) {
  for (int lane = 0; lane < kCell; lane += kWidth) {
    Vec parts[4] = {0.0f, 0.0f, 0.0f, 0.0f};
    for (Index k = 0; k < terms; k += 4) {
      unrolled<4>([&](auto j) __attribute__((always_inline)) {
        const Vec w = Vec::load(values + (k + j) * kCell + lane);
        parts[j] = w * w + parts[j];
      });
    }
    const Equalised columns((parts[0] + parts[1]) + (parts[2] + parts[3]), terms);
    Vec corrections[2] = {0.0f, 0.0f};
    for (Index first = 0; first < terms; first += kSignPeriod) {
      unrolled<kSignPeriod / 2>([&](auto pair) __attribute__((always_inline)) {
        if (2 * pair >= kCell && first + kCell == terms) return;
        const Index at = (first + 2 * pair) * kCell + lane;
        const Vec w0 = Vec::load(values + at) * columns.inverse;
        const Vec w1 = Vec::load(values + at + kCell) *
                       (is_negated(kWidth, 2 * pair + 1) ? -columns.inverse : columns.inverse);
        w0.store(slab + kSlabHead + at);
        w1.store(slab + kSlabHead + at + kCell);
        unrolled<2>([&](auto v) __attribute__((always_inline)) {
          if constexpr (is_paired(kWidth, v, pair)) corrections[v] = corrections[v] - w0 * w1;
        });
      });
    }
    columns.scale.store(slab + lane);
    const bool is_second = (number * kCell + lane) / kWidth % 2 == 1;
    ((is_second ? corrections[1] : corrections[0]) * columns.scale).store(slab + kCell + lane);
  }
}

// Prefetches the stretch at `offset` and moves on, unless that has reached `end`. Around a branch
// that it can see, GCC moves the sums from register to register. The prefetches lie out of line, as
// most calls have none, and a jump over them would slow the products.
TAILFUSE_INLINE void fetch_next(const float* ahead, const Index*& offset, const Index* end) {
  constexpr int kLines = floats_per_fetch(kWidth) / kCell;
#if defined(__x86_64__)
  Index at;
  asm volatile(
      "cmp %[end], %[offset]\n jb 3f\n .subsection 1\n 3: mov (%[offset]), %[at]\n add $8, "
      "%[offset]\n"
      ".irp line, 0, 1, 2, 3, 4, 5, 6, 7\n .if \\line < %c[lines]\n"
      "prefetcht1 64 * \\line(%[ahead], %[at], 4)\n .endif\n .endr\n jmp 1f\n .previous\n 1:"
      : [offset] "+r"(offset), [at] "=&r"(at)
      : [end] "r"(end), [ahead] "r"(ahead), [lines] "i"(kLines)
      : "cc", "memory");
#else
  if (offset >= end) return;
  for (Index line = 0; line < kLines; ++line)
    __builtin_prefetch(ahead + *offset + line * kCell, 0, 2);
  ++offset;
#endif
}

// Where a chunk of rows has its operands.
struct PairedChunk {
  const float* rows;
  const float* notes;
  const float* slab;
  float* out;
  const float* ahead;
};

template <int kRows>
TAILFUSE_INLINE const Index* multiply_cell_chunk(const CellPairs& task, const PairedChunk& chunk,
                                                 const Index* offset) {
  const float* notes = chunk.notes;
  const float* const slab = chunk.slab;
  PairedSums sums;
  unrolled<2 * kChunkRows>([&](auto i) __attribute__((always_inline)) {
    sums[i / 2][i % 2] = i < 2 * kRows ? broadcast(notes + i % 2 * task.rows.pitch + i / 2) : 0.0f;
  });
  const Index to_second = kWidth < kCell ? kWidth : task.to_second_slab;
  const float* x = chunk.rows;
  const float* columns[2] = {slab + kSlabHead, slab + kSlabHead + to_second};
  const float* const end = columns[0] + task.terms * kCell;
  const Index per_cell = task.rows.per_cell;
  const float* const ahead = chunk.ahead;
  const Index* const last_offset = task.fetches.end;
  const Index* const last_hurried = task.fetches.hurries ? last_offset : offset;
  do {
    unrolled<kCell / 2>([&](auto pair) __attribute__((always_inline)) {
      if (pair == 1) fetch_next(ahead, offset, last_offset);
      if (pair == 5 && fetches_per_cell(kWidth) > 1) fetch_next(ahead, offset, last_hurried);
      multiply_pair<kRows, 2 * pair>(sums, x, columns);
    });
    x += per_cell;
    columns[0] += Index{kCell} * kCell;
    columns[1] = kWidth < kCell ? columns[0] + kWidth : columns[1] + Index{kCell} * kCell;
    asm("" : "+r"(x), "+r"(columns[0]));
  } while (columns[0] != end);

  asm volatile("" : "+r"(notes)::"memory");  // Or it works out every address beforehand.
  notes += 2 * task.rows.pitch;
  unrolled<2>([&](auto v) __attribute__((always_inline)) {
    const Vec scale = Vec::load(slab + v * to_second);
    const Vec correction = Vec::load(slab + kCell + v * to_second);
    unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
      sums[r][v] = sums[r][v] * scale + correction;
    });
  });
  float* const out = chunk.out;
  float* const second = out + (kWidth < kCell ? kWidth : task.to_second_out);
  // The second vector comes first, so that the first overwrites it where it is left out.
  const auto finish = [&](auto value) __attribute__((always_inline)) {
    unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
      const Vec scale = broadcast(notes + r);
      const Vec y[2] = {value(sums[r][0], scale, out + r * kCell),
                        value(sums[r][1], scale, second + r * kCell)};
      y[1].store(second + r * kCell);
      y[0].store(out + r * kCell);
    });
  };
  if (task.accumulates) {
    finish([](Vec sum, Vec scale, const float* old) { return sum * scale + Vec::load(old); });
  } else {
    finish([](Vec sum, Vec scale, const float*) { return sum * scale; });
  }
  return offset;
}

// The longer chunks have kRows rows.
template <int kRows = kChunkRows>
void multiply_cell_pairs(const CellPairs& task) {
  if constexpr (kRows > 1) {
    if (task.split.rows < kRows) return multiply_cell_pairs<kRows - 1>(task);
  }
  for (Index p = 0; p < task.point_count; ++p) {
    const CellPoint point = task.points[p];
    const Index* offset = task.fetches.next;
    for (Index lane = 0; lane < kCell; lane += Index{2} * kWidth) {
      for (Index i = 0, first = 0; i < task.split.chunks; ++i) {
        const Index rows = i < task.split.longer ? kRows : kRows - 1;
        const Index together = task.per_chunk == 0 ? first : 0;
        const Index start = point.input + i * task.per_chunk;
        const PairedChunk chunk{.rows = task.rows.values + start + together * kCell,
                                .notes = task.rows.notes + start + together,
                                .slab = task.slab + point.weights + lane,
                                .out = task.out + p * task.out_per_point + first * kCell + lane,
                                .ahead = task.ahead + task.points[p + 1].weights};
        if (rows == kRows) {
          offset = multiply_cell_chunk<kRows>(task, chunk, offset);
        } else if constexpr (kRows > 1) {
          offset = multiply_cell_chunk<kRows - 1>(task, chunk, offset);
        }
        first += rows;
      }
    }
  }
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
