// Compiled once for each instruction set.
#include "cpu/routine/attention/kernels.h"

#include "cpu/kernels/bundle.h"

namespace tailfuse::cpu::TAILFUSE_ISA {
namespace {

// For x <= 0. NaN stays NaN, and below 2^-126 it gives 0.
template <class V>
TAILFUSE_INLINE V exp_of_negative(V x) {
  const auto [scale, fraction] =
      math::detail::power_of_two(larger(V(-88.0f), x), math::detail::kLog2E);
  return fraction * scale + scale;
}

void weigh(float* scores, Index keys, attention::Running& running, attention::Fetch& ahead) {
  attention::Fetch next = ahead;
  constexpr int kAtOnce = TAILFUSE_REGISTERS / 8;
  constexpr int kRowsFetched = kWidth == kCell ? 2 : 1;
  using Lanes = Bundle<kAtOnce>;
  const Index whole = keys - keys % kAtOnce;
  for (int lane = 0; lane < kCell; lane += kWidth) {
    float* const first = scores + lane;
    const auto load = [&](Index key) __attribute__((always_inline)) {
      return each_of<Lanes>([&](int i) { return Vec::load(first + (key + i) * kCell); });
    };
    const Vec before = Vec::load(running.largest + lane);
    Lanes most = each_of<Lanes>([&](int) { return before; });
    for (Index key = 0; key < whole; key += kAtOnce) most = larger(load(key), most);
    Vec largest = before;
    for (const Vec& part : most.at) largest = larger(part, largest);
    for (Index key = whole; key < keys; ++key)
      largest = larger(Vec::load(first + key * kCell), largest);

    const Lanes centre = each_of<Lanes>([&](int) { return largest; });
    Lanes sums = 0.0f;
    for (Index key = 0; key < whole; key += kAtOnce) {
      for (int i = 0; i < kRowsFetched && next.rows > 0;
           ++i, --next.rows, next.row += next.per_row) {
        for (Index at = 0; at < next.floats; at += kCell) __builtin_prefetch(next.row + at, 0, 2);
      }
      const Lanes terms = exp_of_negative(load(key) - centre);
      unrolled<kAtOnce>([&](auto i) __attribute__((always_inline)) {
        terms.at[i].store(first + (key + i) * kCell);
      });
      sums = sums + terms;
    }
    Vec total = 0.0f;
    unrolled<kAtOnce>([&](auto i) __attribute__((always_inline)) { total = total + sums.at[i]; });
    for (Index key = whole; key < keys; ++key) {
      const Vec term = exp_of_negative(Vec::load(first + key * kCell) - largest);
      term.store(first + key * kCell);
      total = total + term;
    }
    const Vec rescale = exp_of_negative(before - largest);
    (Vec::load(running.total + lane) * rescale + total).store(running.total + lane);
    rescale.store(running.rescale + lane);
    largest.store(running.largest + lane);
  }
  ahead = next;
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

TAILFUSE_TABLE(attention::OwnKernels, .weigh = weigh, .count_hidden = count_hidden,
               .add_rows = add_rows)
