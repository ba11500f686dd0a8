// Compiled once for each instruction set.
#include "cpu/routine/gradient/kernels.h"

#include "cpu/kernels/multiply.h"
#include "cpu/kernels/winograd_matrices.h"

namespace tailfuse::cpu::TAILFUSE_ISA {
namespace {

using namespace gradient;

// With kLanes, each lane has its own x. Otherwise one value is broadcast.
template <int kRows, int kVecs, bool kLanes>
void sum_rows(const PositionSum& sum, const Row* rows, Index size, Index channel) {
  if constexpr (kRows > 1) {
    if (size < kRows) return sum_rows<kRows - 1, kVecs, kLanes>(sum, rows, size, channel);
  }
  Vec sums[kRows][kVecs];
  const auto each_sum = [&](auto body) __attribute__((always_inline)) {
    unrolled<kRows>([&](auto r) __attribute__((always_inline)) {
      float* const out = sum.out + rows[r].out + channel;
      unrolled<kVecs>([&](auto v)
                          __attribute__((always_inline)) { body(sums[r][v], out + v * kWidth); });
    });
  };
  each_sum([](Vec& each, const float* out) __attribute__((always_inline)) {
    each = 0.0f;
    __builtin_prefetch(out);
  });
  Index starts[kRows];
  TAILFUSE_UNROLL
  for (int r = 0; r < kRows; ++r) starts[r] = rows[r].input;
  const float* const first = sum.x + (kLanes ? channel : 0);
  const float* g = sum.g + channel;
  const Index pitch = sum.pitch;
  Fetch& fetch = *sum.fetch;
  if (fetch.left <= 0) fetch = {fetch.then, fetch.then_left, nullptr, 0, fetch.step};
  const Index step = fetch.left > 0 ? fetch.step : 0;
  const float* ahead = fetch.left > 0 ? fetch.at : g;
  fetch.at = ahead + step * sum.count;
  fetch.left -= step * sum.count;
  for (const Index *term = sum.terms, *end = term + sum.count; term != end; ++term, g += pitch) {
    const float* x = first + *term;
    asm("" : "+r"(x));
    __builtin_prefetch(ahead += step, 0, 2);
    Vec w[kVecs];
    load_panel(w, g, kCell);
    TAILFUSE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec value = kLanes ? Vec::load(x + starts[r]) : Vec(x[starts[r]]);
      TAILFUSE_UNROLL
      for (int v = 0; v < kVecs; ++v) accumulate<(kVecs > 1)>(sums[r][v], value, w[v]);
    }
  }
  asm volatile("" : "+r"(rows));  // Or it works out every address beforehand, and spills them.
  if (sum.accumulates) {
    each_sum([](Vec& each, const float* out)
                 __attribute__((always_inline)) { each = each + Vec::load(out); });
  }
  each_sum([](Vec& each, float* out) __attribute__((always_inline)) { each.store(out); });
}

// In even chunks.
template <int kRows, int kVecs, bool kLanes>
void sum_all_rows(const PositionSum& sum, Index channel) {
  const Row* rows = sum.rows;
  Index left = sum.row_count;
  for (Index chunks = (left + kRows - 1) / kRows; chunks > 0; --chunks) {
    const Index size = left >= chunks * kRows ? kRows : (left + chunks - 1) / chunks;
    sum_rows<kRows, kVecs, kLanes>(sum, rows, size, channel);
    rows += size;
    left -= size;
  }
}

template <int kSlabs = kPanelSlabs>
void sum_panel(const PositionSum& sum, Index channel, Index slabs) {
  if constexpr (kSlabs > 1) {
    if (slabs < kSlabs) return sum_panel<kSlabs - 1>(sum, channel, slabs);
  }
  constexpr int kVecs = kSlabs * kVecsPerCell;
  constexpr int kFit = kAccumulators / kVecs;
  sum_all_rows<(kFit < kMostRows ? kFit : kMostRows), kVecs, false>(sum, channel);
}

void sum_positions(const PositionSum& sum) {
  Index left = (sum.channels + kCell - 1) / kCell;
  for (Index channel = 0, panels = (left + kPanelSlabs - 1) / kPanelSlabs; panels > 0; --panels) {
    const Index slabs = (left + panels - 1) / panels;
    sum_panel(sum, channel, slabs);
    channel += slabs * kCell;
    left -= slabs;
  }
}

void sum_lanes(const PositionSum& sum) {
  for (Index channel = 0; channel < sum.channels; channel += kWidth)
    sum_all_rows<kLanewiseRows, 1, true>(sum, channel);
}

// A change of patches with so many taps, along one axis.
struct LineChange {
  Change change;
  int taps;

  constexpr int points() const { return points_for(taps); }
  constexpr int before() const { return change == Change::of_outputs ? kPatchOutputs : points(); }
  constexpr int after() const { return change == Change::to_taps ? taps : points(); }
  constexpr double factor(int to, int from) const {
    if (change == Change::of_inputs) return winograd::input_matrix(points())[to][from];
    if (change == Change::to_taps) return winograd::evaluation_matrix(points(), taps)[from][to];
    return winograd::evaluation_matrix(points(), kPatchOutputs)[to][from];
  }
};

// Calls emit(index, value) for each result. Adding to -0 is free.
template <LineChange kLine, class Emit>
TAILFUSE_INLINE void change_line(const float* in, Index step, Emit emit) {
  constexpr int kBefore = kLine.before();
  Vec given[kBefore];
  unrolled<kBefore>([&](auto j)
                        __attribute__((always_inline)) { given[j] = Vec::load(in + j * step); });
  const auto total = [&](auto to, int parity) __attribute__((always_inline)) {
    Vec sum = -0.0f;
    unrolled<kBefore>([&](auto j) __attribute__((always_inline)) {
      constexpr auto kFactor = static_cast<float>(kLine.factor(decltype(to)::value, j));
      if (kFactor != 0 && (parity < 0 || j % 2 == parity)) sum = given[j] * kFactor + sum;
    });
    return sum;
  };
  unrolled<kLine.after()>([&](auto i) __attribute__((always_inline)) {
    // The points of a pair differ only in the sign of their odd terms.
    if constexpr (kLine.change == Change::to_taps ||
                  i >= 2 * winograd::point_pairs(kLine.points())) {
      emit(i, total(i, -1));
    } else if constexpr (i % 2 == 0) {
      const Vec even = total(i, 0);
      const Vec odd = total(i, 1);
      emit(i, even + odd);
      emit(i + 1, even - odd);
    }
  });
}

template <LineChange kLine, bool kHasRows>
float change_row(const PatchRow& shared) {
  constexpr int kBefore = kLine.before();
  const PatchRow row = shared;
  const auto [in_down, in_along, in_next] = row.in_steps;
  const auto [out_down, out_along, out_next] = row.out_steps;
  const Index sampled = kLine.change == Change::of_inputs ? in_along + (kHasRows ? in_down : 0) : 0;
  Vec squares = 0.0f;
  for (Index patch = 0; patch < row.patches; ++patch) {
    for (Index channel = 0; channel < row.channels; channel += kWidth) {
      const float* const in = row.in + patch * in_next + channel;
      float* out = row.out + patch * out_next + channel;
      const Vec one = Vec::load(in + sampled);
      squares = one * one + squares;
      const auto store = [&, step = out_along](int j, Vec value) { value.store(out + j * step); };
      if constexpr (!kHasRows) {
        change_line<kLine>(in, in_along, store);
        continue;
      }
      alignas(64) float between[kLine.after()][kBefore * kWidth];
      for (Index j = 0; j < kBefore; ++j) {
        change_line<kLine>(in + j * in_along, in_down,
                           [&](int i, Vec value) { value.store(between[i] + j * kWidth); });
      }
      for (const float* line : between) {
        change_line<kLine>(line, kWidth, store);
        out += out_down;
      }
    }
  }
  return lane_totals<kWidth>([&](int) { return squares; }, 0).raw[0];
}

template <Change kChange>
float change_by(const PatchRow& row) {
  if (row.has_rows) return change_row<LineChange{kChange, 3}, true>(row);
  if (row.taps == 3) return change_row<LineChange{kChange, 3}, false>(row);
  if (row.taps == 4) return change_row<LineChange{kChange, 4}, false>(row);
  return change_row<LineChange{kChange, 5}, false>(row);
}

float change_patches(const PatchRow& row) {
  if (row.change == Change::of_inputs) return change_by<Change::of_inputs>(row);
  if (row.change == Change::of_outputs) return change_by<Change::of_outputs>(row);
  return change_by<Change::to_taps>(row);
}

float sum_squares(const float* values, Index rows, Index pitch, Index channels) {
  Vec total = 0.0f;
  for (Index row = 0; row < rows; ++row, values += pitch) {
    Vec own = 0.0f;
    for (Index channel = 0; channel < channels; channel += kWidth) {
      const Vec value = Vec::load(values + channel);
      own = value * value + own;
    }
    total = total + own;
  }
  return lane_totals<kWidth>([&](int) { return total; }, 0).raw[0];
}

// As in PyTorch, the first maximum wins, or else the last NaN.
void add_at_maxima(const PoolWindow& shared) {
  const PoolWindow window = shared;
  for (Index channel = 0; channel < window.channels; channel += kWidth) {
    const float* const x = window.x + channel;
    Vec largest = Vec::load(x + window.taps[0]);
    Mask winner{};
    for (int t = 1; t < window.tap_count; ++t) {
      const Vec value = Vec::load(x + window.taps[t]);
      const Mask wins = (value > largest) | (value != value);
      largest = select(wins, value, largest);
      winner = wins ? t : winner;
    }
    const Vec g = Vec::load(window.g + channel);
    for (int t = 0; t < window.tap_count; ++t) {
      float* const out = window.out + window.taps[t] + channel;
      (Vec::load(out) + select(winner == t, g, 0.0f)).store(out);
    }
  }
}

}  // namespace
}  // namespace tailfuse::cpu::TAILFUSE_ISA

TAILFUSE_TABLE(gradient::OwnKernels, sum_positions, sum_lanes, change_patches, sum_squares,
               add_at_maxima)
