// Compiled once for each instruction set.
#include "cpu/routine/attention/kernels.h"

#include "cpu/contraction/paired/kernels.h"
#include "cpu/kernels/bundle.h"

namespace tailfuse::cpu::TAILFUSE_ISA {
namespace {

using namespace paired;

// For x up to a few. NaN stays NaN, and below 2^-126 it gives 0.
template <class V>
TAILFUSE_INLINE V exp_of_negative(V x) {
  const auto [scale, fraction] =
      math::detail::power_of_two(larger(V(-88.0f), x), math::detail::kLog2E);
  return fraction * scale + scale;
}

constexpr int kAtOnce = TAILFUSE_REGISTERS / 8;
using Keys = Bundle<kAtOnce>;

TAILFUSE_INLINE Keys load_keys(const float* cells) {
  return each_of<Keys>([&](int i) { return Vec::load(cells + Index{i} * kCell); });
}

TAILFUSE_INLINE Vec largest_of(const float* cells, Index keys, Vec least) {
  Keys most = each_of<Keys>([&](int) { return least; });
  Index key = 0;
  for (; key + kAtOnce <= keys; key += kAtOnce) most = larger(load_keys(cells + key * kCell), most);
  Vec largest = least;
  for (const Vec& part : most.at) largest = larger(part, largest);
  for (; key < keys; ++key) largest = larger(Vec::load(cells + key * kCell), largest);
  return largest;
}

TAILFUSE_INLINE Vec total_of(const Keys& sums) {
  Vec total = 0.0f;
  unrolled<kAtOnce>([&](auto i) __attribute__((always_inline)) { total = total + sums.at[i]; });
  return total;
}

TAILFUSE_INLINE void fetch_rows(attention::Fetch& next, int rows) {
  for (int i = 0; i < rows && next.rows > 0; ++i, --next.rows, next.row += next.per_row) {
    for (Index at = 0; at < next.floats; at += kCell) __builtin_prefetch(next.row + at, 0, 2);
  }
}

TAILFUSE_INLINE void update(attention::Running& running, int lane, Vec largest, Vec total) {
  const Vec rescale = exp_of_negative(Vec::load(running.largest + lane) - largest);
  (Vec::load(running.total + lane) * rescale + total).store(running.total + lane);
  rescale.store(running.rescale + lane);
  largest.store(running.largest + lane);
}

void weigh(attention::Scores scores, attention::Running& running, attention::Fetch& ahead) {
  attention::Fetch next = ahead;
  const Index whole = scores.keys - scores.keys % kAtOnce;
  for (int lane = 0; lane < kCell; lane += kWidth) {
    float* const first = scores.cells + lane;
    const Vec largest = largest_of(first, scores.keys, Vec::load(running.largest + lane));
    const Keys centre = each_of<Keys>([&](int) { return largest; });
    Keys sums = 0.0f;
    for (Index key = 0; key < whole; key += kAtOnce) {
      fetch_rows(next, kWidth == kCell ? 2 : 1);
      const Keys terms = exp_of_negative(load_keys(first + key * kCell) - centre);
      unrolled<kAtOnce>([&](auto i) __attribute__((always_inline)) {
        terms.at[i].store(first + (key + i) * kCell);
      });
      sums = sums + terms;
    }
    Vec total = total_of(sums);
    for (Index key = whole; key < scores.keys; ++key) {
      const Vec term = exp_of_negative(Vec::load(first + key * kCell) - largest);
      term.store(first + key * kCell);
      total = total + term;
    }
    update(running, lane, largest, total);
  }
  ahead = next;
}

// The weights are added to values whose RMS is about 1. The largest of each block is made about 4,
// which suits one weight among tiny ones as well as many that are alike.
void weigh_pairs(attention::Scores scores, attention::Running& running, attention::Fetch& ahead) {
  constexpr float kLargestExponent = 1.4f;
  constexpr int kPeriod = 2 * kCell;  // Of the signs.
  attention::Fetch next = ahead;
  const Index terms = (scores.keys + kCell - 1) & -kCell;
  for (Index at = scores.keys * kCell; at < terms * kCell; at += kWidth)
    Vec(-math::kInfinity).store(scores.cells + at);
  for (int lane = 0; lane < kCell; lane += kWidth) {
    float* const first = scores.cells + lane;
    const Vec own_largest = largest_of(first, terms, -math::kInfinity);
    const Keys centre = each_of<Keys>([&](int) { return own_largest - kLargestExponent; });
    Keys sums = 0.0f;
    Vec corrections[2] = {0.0f, 0.0f};
    for (Index start = 0; start < terms; start += kPeriod) {
      fetch_rows(next, kWidth);
      float* const cells = first + start * kCell;
      unrolled<kPeriod / kAtOnce>([&](auto part) __attribute__((always_inline)) {
        constexpr int kKey = part * kAtOnce;
        if (kKey >= kCell && start + kCell == terms) return;
        Keys w = exp_of_negative(load_keys(cells + Index{kKey} * kCell) - centre);
        sums = sums + w;
        unrolled<kAtOnce>([&](auto i) __attribute__((always_inline)) {
          if constexpr (is_negated(kWidth, kKey + i)) w.at[i] = -w.at[i];
          w.at[i].store(cells + Index{kKey + i} * kCell);
          unrolled<2>([&](auto v) __attribute__((always_inline)) {
            if constexpr (i % 2 == 1 && is_paired(kWidth, v, (kKey + i) / 2))
              corrections[v] = corrections[v] - w.at[i - 1] * w.at[i];
          });
        });
      });
    }
    const Vec largest = larger(own_largest, Vec::load(running.largest + lane));
    const Vec scale = exp_of_negative(centre.at[0] - largest);
    const bool is_second = (scores.slab * kCell + lane) / kWidth % 2 == 1;
    scale.store(first - kSlabHead);
    ((is_second ? corrections[1] : corrections[0]) * scale).store(first - kSlabHead + kCell);
    update(running, lane, largest, total_of(sums) * scale);
  }
  ahead = next;
}

// The mean of term(value) over the rows, for the vector of features from `first` on.
template <class Term>
TAILFUSE_INLINE Vec mean_of(const attention::Features& x, Index first, Term term) {
  Vec sum = 0.0f;
  for (Index row = 0; row < x.count; ++row)
    sum = sum + term(Vec::load(x.rows + row * x.width + first));
  return sum * (1 / static_cast<float>(x.count));
}

void standardise(const attention::Features& shared) {
  const attention::Features x = shared;
  for (Index first = 0; first < x.width; first += kWidth) {
    const Vec mean = mean_of(x, first, [](Vec value) { return value; });
    const Vec square =
        mean_of(x, first, [&](Vec value) { return (value - mean) * (value - mean); });
    const Vec scale = square_root(larger(Vec(1e-30f), square));
    const Vec inverse = 1.0f / scale;
    scale.store(x.each + first);
    for (float* at = x.rows + first; at < x.rows + x.count * x.width; at += x.width)
      ((Vec::load(at) - mean) * inverse).store(at);
  }
}

void count_tiny(const attention::Features& shared) {
  const attention::Features x = shared;
  for (Index first = 0; first < x.width; first += kWidth) {
    const Vec square = mean_of(x, first, [](Vec value) { return value * value; });
    const Vec tiny = larger(Vec(1e-12f), square_root(square) * kTinyRatio);
    mean_of(x, first, [&](Vec value) {
      return select(tiny < math::abs(value), 0.0f, 1.0f);
    }).store(x.each + first);
  }
}

Index count_hidden(const float* mask, Index keys, Index per_key, attention::Hiding hiding) {
  const auto shows = [&](Index first, Index count) __attribute__((always_inline)) {
    Vec shown = 0.0f;
    const Vec inside = hiding.is_inside ? 0.0f : 1.0f;
    for (Index key = first; key < first + count; ++key) {
      for (int lane = 0; lane < kCell; lane += kWidth) {
        const Vec x = Vec::load(mask + key * per_key + lane);
        shown = shown + select((Vec(hiding.low) <= x) & (x <= hiding.high), inside, 1.0f - inside);
      }
    }
    return lane_totals<kWidth>([&](int) { return shown; }, 0).raw[0] != 0;
  };
  constexpr Index kStride = 16;
  Index key = 0;
  if (keys == 0 || shows(0, 1)) return 0;
  while (key + kStride <= keys && !shows(key, kStride)) key += kStride;
  while (key < keys && !shows(key, 1)) ++key;
  return key;
}

template <int kVecs>
TAILFUSE_INLINE void add_part_of_rows(float* sums, float rescale, const float* weights,
                                      const float* values, Index keys, Index per_key) {
  using Lanes = Bundle<kVecs>;
  const auto load = [](const float* from) __attribute__((always_inline)) {
    return each_of<Lanes>([&](int i) { return Vec::load(from + Index{i} * kWidth); });
  };
  Lanes even = 0.0f;
  Lanes odd = 0.0f;
  Index key = 0;
  for (; key + 1 < keys; key += 2) {
    even = load(values + key * per_key) * weights[key * kCell] + even;
    odd = load(values + (key + 1) * per_key) * weights[(key + 1) * kCell] + odd;
  }
  if (key < keys) even = load(values + key * per_key) * weights[key * kCell] + even;
  const Lanes all = load(sums) * rescale + (even + odd);
  unrolled<kVecs>([&](auto i)
                      __attribute__((always_inline)) { all.at[i].store(sums + i * kWidth); });
}

void add_rows(float* sums, Index width, float rescale, const float* weights, const float* values,
              Index keys, Index per_key) {
  constexpr Index kPart = Index{4} * kWidth;
  Index i = 0;
  for (; i + kPart <= width; i += kPart)
    add_part_of_rows<4>(sums + i, rescale, weights, values + i, keys, per_key);
  for (; i < width; i += kCell)
    add_part_of_rows<kVecsPerCell>(sums + i, rescale, weights, values + i, keys, per_key);
}

}  // namespace
}  // namespace tailfuse::cpu::TAILFUSE_ISA

TAILFUSE_TABLE(attention::OwnKernels, .weigh = weigh, .weigh_pairs = weigh_pairs,
               .standardise = standardise, .count_tiny = count_tiny, .count_hidden = count_hidden,
               .add_rows = add_rows)
