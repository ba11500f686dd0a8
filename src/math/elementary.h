// exp, log and their relatives, for any lane type V.
//
// V converts from float and has + - * /, comparisons, select and square_root; smaller(a, b) and
// larger(a, b), which return b where either is NaN; with_nan(mask, v); and V::Bits, an unsigned
// 32-bit lane type reached by to_bits and V::from_bits.
//
// Errors are bounds over all float32 arguments, with or without FMA, as tests/math measures them.
// The polynomials are weighted minimax fits.
#pragma once

#ifndef TAILFUSE_INLINE
#define TAILFUSE_INLINE [[gnu::always_inline]] inline
#endif

namespace tailfuse::math {

inline constexpr float kInfinity = __builtin_huge_valf();

template <class V>
TAILFUSE_INLINE V polynomial(V /*x*/, float c) {
  return V(c);
}

// Coefficients from the constant term up.
template <class V, class... Rest>
TAILFUSE_INLINE V polynomial(V x, float c, Rest... rest) {
  return polynomial(x, rest...) * x + c;
}

template <class V>
TAILFUSE_INLINE V abs(V x) {
  return V::from_bits(to_bits(x) & 0x7FFFFFFFU);
}

// Limits x to [low, high]; NaN stays NaN.
template <class V>
TAILFUSE_INLINE V bounded(V x, float low, float high) {
  return smaller(V(high), larger(V(low), x));
}

namespace detail {

// ln 2 in two parts. The first is short enough for its product with an exponent to be exact.
inline constexpr float kLn2High = 0.693145752f;
inline constexpr float kLn2Low = 1.42860677e-6f;

template <class V>
struct Reduced {
  typename V::Bits exponent;  // Its low bits hold n + bias.
  V fraction;                 // exp(x - n ln 2) - 1, with n the integer nearest x / ln 2.
};

template <int kBias, class V>
TAILFUSE_INLINE Reduced<V> reduce(V x) {
  constexpr float kRounder = 12582912.0f + kBias;  // Near 1.5 * 2^23, floats are the integers.
  const V shifted = x * 1.44269502f + kRounder;
  const V n = shifted - kRounder;
  const V r = x - n * kLn2High - n * kLn2Low;
  const V rest =
      polynomial(r, 0.49999997f, 0.166665465f, 0.0416674353f, 0.00836625881f, 0.00138706458f);
  return {to_bits(shifted), rest * (r * r) + r};
}

// log(1 + f) = 2 atanh(f / (2 + f)), for f in [-1/2, 1].
template <class V>
TAILFUSE_INLINE V log1p_near_zero(V f) {
  const V s = f / (f + 2.0f);
  const V z = s * s;
  const V rest = polynomial(z, 0.666664124f, 0.400217384f, 0.279985577f, 0.280271113f) * z;
  return f - s * (f - rest);  // 2s = f - s f, and f is exact.
}

}  // namespace detail

// Error: 1.5 ulp, subnormal results included.
template <class V>
TAILFUSE_INLINE V exp(V x) {
  const auto [exponent, fraction] = detail::reduce<254>(bounded(x, -104.0f, 89.0f));
  // 2^n in two halves, as it may be no normal number itself.
  const auto half = exponent >> 1;
  return (fraction + 1.0f) * V::from_bits(half << 23) * V::from_bits((exponent - half) << 23);
}

// exp(x) - 1 with x limited to [-20, 20].
template <class V>
TAILFUSE_INLINE V bounded_expm1(V x) {
  const auto [exponent, fraction] = detail::reduce<127>(bounded(x, -20.0f, 20.0f));
  const V scale = V::from_bits(exponent << 23);
  return fraction * scale + (scale - 1.0f);
}

// Error: 1.5 ulp.
template <class V>
TAILFUSE_INLINE V log(V x) {
  constexpr unsigned kSqrtHalf = 0x3F3504F3;
  constexpr unsigned kOne = 0x3F800000;
  const auto subnormal = x < 1.17549435e-38f;
  // x = 2^n m, with m in [sqrt(1/2), sqrt(2)).
  const auto bits = to_bits(select(subnormal, x * 8388608.0f, x)) + (kOne - kSqrtHalf);
  const V m = V::from_bits((bits & 0x007FFFFFU) + kSqrtHalf);
  const V biased = V::from_bits((bits >> 23) | 0x4B000000U) - 8388608.0f;
  const V n = biased - select(subnormal, V(150.0f), V(127.0f));
  const V result = n * detail::kLn2High + (n * detail::kLn2Low + detail::log1p_near_zero(m - 1.0f));
  return with_nan(x < 0.0f, select(x == 0.0f, V(-kInfinity), select(x < kInfinity, result, x)));
}

// The standard normal distribution function.
template <class V>
TAILFUSE_INLINE V normal_cdf(V x) {
  const V t = 1.0f / (abs(x) * 0.3125f + 1.0f);
  const V ratio = polynomial(t, 0.124662347f, 0.124903329f, 0.109672479f, 0.105401941f,
                             -0.0045233448f, 0.140358403f, -0.135803461f, 0.0353284106f);
  const V tail = exp(x * x * -0.5f) * (ratio * t);
  return select(x < 0.0f, tail, 1.0f - tail);
}

}  // namespace tailfuse::math
