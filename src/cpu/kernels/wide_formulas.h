// The functions that src/math asks of a lane type because float32 is too short to work them out.
// They take float64 inside, and leave rare lanes to the C library.
#pragma once

#include "cpu/kernels/bundle.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

using WideLanes = double __attribute__((vector_size(kWidth * 8)));

// A macro, as passing such a vector to a function depends on the instruction set.
#define TAILFUSE_AS(Type, lanes) __builtin_convertvector(lanes, Type)

// Adding this and taking it away again rounds to an integer.
inline constexpr double kWideRounder = 0x1.8p52;

template <class Slow>
TAILFUSE_INLINE Vec mended(Vec fast, Mask holds, Slow slow) {
  if (holds_everywhere(holds)) return fast;
  for (int i = 0; i < kWidth; ++i) {
    if (holds[i] == 0) fast.raw[i] = slow(i);
  }
  return fast;
}

// For the lanes whose argument is too large for the reduction below.
[[gnu::noinline]] inline Vec mended_sine(Vec fast, Vec x, Mask is_modest, int quarters) {
  return mended(fast, is_modest, [&](int i) {
    return quarters == 0 ? __builtin_sinf(x.raw[i]) : __builtin_cosf(x.raw[i]);
  });
}

// sin(x + quarters * pi / 2). The first part of pi / 2 has 33 bits, so its product is exact.
template <int kCount>
TAILFUSE_INLINE Bundle<kCount> turned_sine(Bundle<kCount> x, int quarters) {
  using Lanes = Bundle<kCount>;
  const auto is_modest = math::abs(x) < 1e6f;
  const Lanes modest = select(is_modest, x, 0.0f);
  Mask quadrants[kCount];
  const Lanes r = each_of<Lanes>([&](int i) __attribute__((always_inline)) -> Vec {
    const WideLanes wide = TAILFUSE_AS(WideLanes, modest.at[i].raw);
    const WideLanes turns = wide * 0.6366197723675814 + kWideRounder - kWideRounder;
    quadrants[i] = TAILFUSE_AS(Mask, turns) + quarters;
    return TAILFUSE_AS(Floats, wide - turns * 0x1.921fb544p0 - turns * 6.077100506506192e-11);
  });
  const Lanes z = r * r;
  const Lanes odd = math::with_sign(
      math::polynomial(z, -1.0f / 6, 1.0f / 120, -1.0f / 5040, 1.0f / 362880) * z * r + r, r);
  const Lanes even =
      math::polynomial(z, 1.0f, -0.5f, 1.0f / 24, -1.0f / 720, 1.0f / 40320, -1.0f / 3628800);
  const Lanes fast = each_of<Lanes>([&](int i) __attribute__((always_inline)) {
    const Vec y = select((quadrants[i] & 1) != 0, even.at[i], odd.at[i]);
    return select((quadrants[i] & 2) != 0, -y, y);
  });
  Mask all = is_modest.at[0];
  for (const Mask each : is_modest.at) all &= each;
  if (__builtin_expect(holds_everywhere(all), 1)) return fast;
  return each_of<Lanes>(
      [&](int i) { return mended_sine(fast.at[i], x.at[i], is_modest.at[i], quarters); });
}

inline Vec power(Vec x, Vec y) {
  constexpr unsigned kSqrtHalf = 0x3F3504F3;
  // x = 2^n m, with m in [sqrt(1/2), sqrt(2)), and log(m) = 2 atanh(s).
  const Vec::Bits bits = to_bits(x) - kSqrtHalf;
  const WideLanes m = TAILFUSE_AS(WideLanes, Vec::from_bits((bits & 0x007FFFFFU) + kSqrtHalf).raw);
  const WideLanes s = (m - 1) / (m + 1);
  WideLanes series{};
  TAILFUSE_UNROLL
  for (int term = 13; term > 0; term -= 2) series = series * (s * s) + 2.8853900817779268 / term;
  const WideLanes n = TAILFUSE_AS(WideLanes, reinterpret_cast<Mask>(bits) >> 23);
  const WideLanes exponent = TAILFUSE_AS(WideLanes, y.raw) * (s * series + n);
  const WideLanes whole = exponent + kWideRounder - kWideRounder;
  const WideLanes r = (exponent - whole) * 0.6931471805599453;
  WideLanes fraction{};
  TAILFUSE_UNROLL
  for (int term = 10; term > 0; --term) fraction = (fraction + 1) * (r * (1.0 / term));
  const Vec k = TAILFUSE_AS(Floats, whole);
  const Vec scale = Vec::from_bits(to_bits(k + math::detail::kRounder<127>) << 23);
  const Mask is_plain = (x > 1.2e-38f) & (x < math::infinity()) & (math::abs(k) < 125.0f);
  const Mask is_zero = (to_bits(x) == 0) & (y > 0.0f);
  return mended(select(is_zero, 0.0f, TAILFUSE_AS(Floats, fraction + 1) * scale),
                is_plain | is_zero, [&](int i) { return __builtin_powf(x.raw[i], y.raw[i]); });
}

// With a quotient this short, float64 neither rounds it to the next integer nor loses a bit.
inline Vec modulo(Vec x, Vec y) {
  const Mask is_short = (math::abs(x / y) < 1e8f) & (math::abs(y) < math::infinity());
  const WideLanes above = TAILFUSE_AS(WideLanes, select(is_short, x, 0.0f).raw);
  const WideLanes below = TAILFUSE_AS(WideLanes, select(is_short, y, 1.0f).raw);
  const WideLanes whole = TAILFUSE_AS(WideLanes, TAILFUSE_AS(Mask, above / below));
  return mended(math::with_sign<Vec>(TAILFUSE_AS(Floats, above - whole * below), x), is_short,
                [&](int i) { return __builtin_fmodf(x.raw[i], y.raw[i]); });
}

#undef TAILFUSE_AS

template <int kCount>
TAILFUSE_INLINE Bundle<kCount> sine(Bundle<kCount> x) {
  return turned_sine(x, 0);
}

template <int kCount>
TAILFUSE_INLINE Bundle<kCount> cosine(Bundle<kCount> x) {
  return turned_sine(x, 1);
}

template <int kCount>
TAILFUSE_INLINE Bundle<kCount> power(Bundle<kCount> x, Bundle<kCount> y) {
  return each_of<Bundle<kCount>>([&](int i) { return power(x.at[i], y.at[i]); });
}

template <int kCount>
TAILFUSE_INLINE Bundle<kCount> modulo(Bundle<kCount> x, Bundle<kCount> y) {
  return each_of<Bundle<kCount>>([&](int i) { return modulo(x.at[i], y.at[i]); });
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
