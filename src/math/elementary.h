// exp, log and their relatives, for any lane type V.
//
// V converts from float and has + - * /, comparisons, select and square_root; smaller(a, b) and
// larger(a, b), which return b where either is NaN; with_nan(mask, v); sine, cosine, power and
// modulo, which need more than float32 inside; and V::Bits, an unsigned 32-bit lane type reached by
// to_bits and V::from_bits.
//
// tests/math holds each to its stated error on a sweep of all of float32, with and without FMA.
// The polynomials are weighted minimax fits.
#pragma once

#ifndef TAILFUSE_INLINE
#define TAILFUSE_INLINE [[gnu::always_inline]] inline
#endif

namespace tailfuse::math {

#ifdef __CUDACC_RTC__  // NVRTC 12 has no constant expression for it.
TAILFUSE_INLINE float infinity() { return __int_as_float(0x7F800000); }
#else
inline constexpr float kInfinity = __builtin_huge_valf();
TAILFUSE_INLINE float infinity() { return kInfinity; }
#endif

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

// The size of one, with the sign of the other.
template <class V>
TAILFUSE_INLINE V with_sign(V size, V like) {
  return V::from_bits(to_bits(abs(size)) | (to_bits(like) & 0x80000000U));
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

inline constexpr float kLog2E = 1.44269502f;

// Near 1.5 * 2^23 the floats are the integers. Adding this rounds a number to an integer n, and
// leaves n + bias in the low bits.
template <int kBias>
inline constexpr float kRounder = 12582912.0f + kBias;

template <class V>
struct Power {
  V scale;     // 2^n, but 0 for n = -127 and Inf for n = 128.
  V fraction;  // 2^(y - n) - 1
};

// 2^y in two parts, for y = x * factor in [-127, 128].
template <class V>
TAILFUSE_INLINE Power<V> power_of_two(V x, float factor) {
  const V shifted = x * factor + kRounder<127>;
  const V r = x * factor - (shifted - kRounder<127>);
  return {V::from_bits(to_bits(shifted) << 23),
          polynomial(r, 0.693147182f, 0.240226492f, 0.0555036739f, 0.00961830933f, 0.0013387393f,
                     0.000153828965f) *
              r};
}

// log(1 + f) = 2 atanh(f / (2 + f)), for f in [-1/2, 1].
template <class V>
TAILFUSE_INLINE V log1p_near_zero(V f) {
  const V s = f / (f + 2.0f);
  const V z = s * s;
  const V rest = polynomial(z, 0.666664124f, 0.400217384f, 0.279985577f, 0.280271113f) * z;
  return f - s * (f - rest);  // 2s = f - s f, and f is exact.
}

// The base 2 logarithm of the standard normal distribution's share beyond |x|, from a fit.
template <class V>
TAILFUSE_INLINE V log2_normal_tail(V x) {
  return polynomial(abs(x), -1.0f, -1.151106f, -0.459198594f, -0.0525327772f, 0.00712578557f,
                    -0.000190957086f, -0.000161575401f, 3.37922029e-05f, -2.33914193e-06f);
}

// 2u, where the tanh form of GELU is x (1 + tanh(u)) / 2.
template <class V>
TAILFUSE_INLINE V twice_gelu_argument(V x) {
  return x * (x * x * 0.0713548163f + 1.59576912f);
}

}  // namespace detail

// Error: 1.5 ulp, subnormal results included.
template <class V>
TAILFUSE_INLINE V exp(V x) {
  x = bounded(x, -104.0f, 89.0f);
  const V shifted = x * detail::kLog2E + detail::kRounder<254>;
  const V n = shifted - detail::kRounder<254>;
  const V r = x - n * detail::kLn2High - n * detail::kLn2Low;
  const V power = polynomial(r, 1.0f, 1.0f, 0.49999997f, 0.166665465f, 0.0416674353f,
                             0.00836625881f, 0.00138706458f);
  // 2^n in two halves, as it may be no normal number itself.
  const auto half = to_bits(shifted) >> 1;
  return power * V::from_bits(half << 23) * V::from_bits((to_bits(shifted) - half) << 23);
}

// exp(rate x), for use beside a 1: the error grows with |x|, and results below 2^-126 may be 0.
template <class V>
TAILFUSE_INLINE V quick_exp(V x, float rate) {
  const float factor = rate * detail::kLog2E;
  const float low = (factor > 0 ? -127.0f : 128.0f) / factor;
  const float high = (factor > 0 ? 128.0f : -127.0f) / factor;
  const auto [scale, fraction] = detail::power_of_two(bounded(x, low, high), factor);
  return (fraction + 1.0f) * scale;
}

// exp(rate x) - 1 with rate x limited to [-20, 20]. Accurate where it is below 1; above, the
// error grows with x.
template <class V>
TAILFUSE_INLINE V bounded_expm1(V x, float rate) {
  const auto [scale, fraction] =
      detail::power_of_two(bounded(x, -20 / rate, 20 / rate), rate * detail::kLog2E);
  return fraction * scale - (1.0f - scale);  // This way round, -0 stays -0.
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
  return with_nan(x < 0.0f, select(x == 0.0f, V(-infinity()), select(x < infinity(), result, x)));
}

// The standard normal distribution function.
template <class V>
TAILFUSE_INLINE V normal_cdf(V x) {
  const V log2_tail = detail::log2_normal_tail(x);
  const auto [scale, fraction] = detail::power_of_two(larger(V(-127.0f), log2_tail), 1.0f);
  const V tail = fraction * scale + scale;
  return select(x < 0.0f, tail, 1.0f - tail);
}

}  // namespace tailfuse::math
