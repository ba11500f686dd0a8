// One formula for each pointwise op. NaN and Inf behave as in PyTorch. The tests hold a formula to
// the error that its comment states, and one that states none to a single rounding.
#pragma once

#include "math/elementary.h"

namespace tailfuse::math::ops {

// clang-format off
template <class V> TAILFUSE_INLINE V copy(V x) { return x; }
template <class V> TAILFUSE_INLINE V neg(V x) { return -x; }
template <class V> TAILFUSE_INLINE V sqrt(V x) { return square_root(x); }
template <class V> TAILFUSE_INLINE V relu(V x) { return larger(V(0.0f), x); }
template <class V> TAILFUSE_INLINE V add(V x, V y) { return x + y; }
template <class V> TAILFUSE_INLINE V sub(V x, V y) { return x - y; }
template <class V> TAILFUSE_INLINE V mul(V x, V y) { return x * y; }
template <class V> TAILFUSE_INLINE V div(V x, V y) { return x / y; }
template <class V> TAILFUSE_INLINE V minimum(V x, V y) { return with_nan(x != x, smaller(x, y)); }
template <class V> TAILFUSE_INLINE V maximum(V x, V y) { return with_nan(x != x, larger(x, y)); }
template <class V> TAILFUSE_INLINE V clamp(V x, V low, V high) { return minimum(high, maximum(low, x)); }
template <class V> TAILFUSE_INLINE V leaky_relu(V x, V slope) { return select(x > 0.0f, x, x * slope); }
template <class V> TAILFUSE_INLINE V threshold(V x, V limit, V value) { return select(larger(limit, x) == limit, value, x); }
template <class V> TAILFUSE_INLINE V hardshrink(V x, V limit) { return select(larger(limit, math::abs(x)) == limit, V(0.0f), x); }
template <class V> TAILFUSE_INLINE V sign(V x) { return select(x > 0.0f, V(1.0f), select(x < 0.0f, V(-1.0f), V(0.0f))); }
template <class V> TAILFUSE_INLINE V fmod(V x, V y) { return modulo(x, y); }

// A gradient on its way back through a gate whose input was x.
template <class V> TAILFUSE_INLINE V pass_above(V g, V x, V limit) { return select(x <= limit, V(0.0f), g); }
template <class V> TAILFUSE_INLINE V leak_below(V g, V x, V slope) { return select(x > 0.0f, g, g * slope); }

// Among floats, true is 1 and false is 0.
template <class V> TAILFUSE_INLINE V equal(V x, V y) { return select(x == y, V(1.0f), V(0.0f)); }
template <class V> TAILFUSE_INLINE V not_equal(V x, V y) { return select(x == y, V(0.0f), V(1.0f)); }
template <class V> TAILFUSE_INLINE V less(V x, V y) { return select(x < y, V(1.0f), V(0.0f)); }
template <class V> TAILFUSE_INLINE V less_equal(V x, V y) { return select(x <= y, V(1.0f), V(0.0f)); }
template <class V> TAILFUSE_INLINE V greater(V x, V y) { return less(y, x); }
template <class V> TAILFUSE_INLINE V greater_equal(V x, V y) { return less_equal(y, x); }
template <class V> TAILFUSE_INLINE V where(V mask, V x, V y) { return select(mask == 0.0f, y, x); }

// Error: 2 ulp.
template <class V> TAILFUSE_INLINE V sin(V x) { return sine(x); }
template <class V> TAILFUSE_INLINE V cos(V x) { return cosine(x); }

// Error: 4 ulp.
template <class V> TAILFUSE_INLINE V tan(V x) { return sine(x) / cosine(x); }

// Error: 1 ulp.
template <class V> TAILFUSE_INLINE V pow(V x, V y) { return power(x, y); }

// Error: 1.5 ulp.
template <class V> TAILFUSE_INLINE V rsqrt(V x) { return 1.0f / square_root(x); }

// These round once for each arithmetic operation.
template <class V> TAILFUSE_INLINE V mul_add(V x, V scale, V shift) { return x * scale + shift; }
template <class V> TAILFUSE_INLINE V sub_mul(V x, V shift, V scale) { return (x - shift) * scale; }
// clang-format on

using math::abs;
using math::exp;
using math::log;

// Halves go to the even neighbour. From 2^23 on, every float is whole.
template <class V>
TAILFUSE_INLINE V round(V x) {
  constexpr float kWhole = 8388608.0f;
  return select(abs(x) < kWhole, with_sign((abs(x) + kWhole) - kWhole, x), x);
}

template <class V>
TAILFUSE_INLINE V floor(V x) {
  const V nearest = round(x);
  return select(nearest > x, nearest - 1.0f, nearest);
}

template <class V>
TAILFUSE_INLINE V ceil(V x) {
  return -floor(-x);
}

template <class V>
TAILFUSE_INLINE V trunc(V x) {
  return with_sign(floor(abs(x)), x);
}

// It has the sign of y.
template <class V>
TAILFUSE_INLINE V remainder(V x, V y) {
  const V rest = modulo(x, y);
  return select(sign(rest) * sign(y) < 0.0f, rest + y, rest);
}

// The quotient is rounded to a float first. Error: 1 ulp for y = 1.
template <class V>
TAILFUSE_INLINE V trunc_divide(V x, V y) {
  return trunc(x / y);
}

// The quotient that goes with `remainder`. Error: 1 ulp for y = 1.
template <class V>
TAILFUSE_INLINE V floor_divide(V x, V y) {
  const V rest = modulo(x, y);
  const V whole = round((x - rest) / y) - less(sign(rest) * sign(y), V(0.0f));
  return select(y == 0.0f, x / y, whole);
}

// Error: 2.5 ulp.
template <class V>
TAILFUSE_INLINE V log1p(V x) {
  return select(abs(x) < 0.5f, detail::log1p_near_zero(x), log(x + 1.0f));
}

// Error: 4 ulp.
template <class V>
TAILFUSE_INLINE V expm1(V x) {
  return select(x < 1.0f, bounded_expm1(x, 1.0f), exp(x) - 1.0f);
}

// About 0, 1 or Inf, the series needs arguments up to tan(pi / 8). Error: 3 ulp.
template <class V>
TAILFUSE_INLINE V atan(V x) {
  const V size = abs(x);
  const auto is_small = size < 0.41421356f;
  const auto is_large = size > 2.41421356f;
  const V r = select(is_small, size, select(is_large, V(-1.0f), size - 1.0f)) /
              select(is_small, V(1.0f), select(is_large, size, size + 1.0f));
  const V rest = polynomial(r * r, -1.0f / 3, 1.0f / 5, -1.0f / 7, 1.0f / 9, -1.0f / 11, 1.0f / 13,
                            -1.0f / 15, 1.0f / 17);
  const V centre = select(is_small, V(0.0f), select(is_large, V(1.57079633f), V(0.785398163f)));
  return with_sign(centre + (r * r * rest * r + r), x);
}

// Near 0 it is the series. Error: 5 ulp.
template <class V>
TAILFUSE_INLINE V erf(V x) {
  const V series = polynomial(x * x, 1.12837917f, -0.376126389f, 0.112837917f, -0.0268661706f,
                              0.00522397763f, -0.000854832702f, 0.00012055333f);
  const V far = 1.0f - normal_cdf(abs(x) * -1.41421356f) * 2.0f;
  return select(abs(x) > 0.6f, with_sign(far, x), x * series);
}

// Error: 2 ulp.
template <class V>
TAILFUSE_INLINE V hardsigmoid(V x) {
  return bounded(x + 3.0f, 0.0f, 6.0f) * (1.0f / 6);
}

// Error: 3 ulp.
template <class V>
TAILFUSE_INLINE V hardswish(V x) {
  return x * hardsigmoid(x);
}

// Error: 5 ulp, or 1e-8 where that is more.
template <class V>
TAILFUSE_INLINE V sigmoid(V x) {
  return 1.0f / (quick_exp(x, -1.0f) + 1.0f);
}

// To the nearest value of that type, and a tie to the even one.
template <class V>
TAILFUSE_INLINE V to_bfloat16(V x) {
  const auto bits = to_bits(x);
  return with_nan(x != x,
                  V::from_bits((bits + 0x8000U - (((bits >> 16) + 1U) & 1U)) & 0xFFFF0000U));
}

// Likewise. Beside a power of two that is 2^13 times as large, a float keeps 11 bits.
template <class V>
TAILFUSE_INLINE V to_float16(V x) {
  const V large = bounded(V::from_bits(to_bits(x) & 0x7F800000U), 1.0f / 16384, 65536.0f) * 8192.0f;
  const V size = math::abs(x) + large - large;
  return with_sign(select(size > 65504.0f, V(infinity()), size), x);
}

// Error: 4 ulp, or 5e-8 where that is more.
template <class V>
TAILFUSE_INLINE V silu(V x) {
  return x / (quick_exp(x, -1.0f) + 1.0f);
}

// Error: 4 ulp.
template <class V>
TAILFUSE_INLINE V tanh(V x) {
  const V m = bounded_expm1(x, 2.0f);
  return m / (m + 2.0f);
}

// Error: 3 ulp for alpha = 1.
template <class V>
TAILFUSE_INLINE V elu(V x, V alpha) {
  return select(x > 0.0f, x, bounded_expm1(x, 1.0f) * alpha);
}

// log(1 + exp(beta x)) / beta, or x where beta x exceeds the threshold. Error: 3 ulp for beta = 1.
template <class V>
TAILFUSE_INLINE V softplus(V x, V beta, V threshold) {
  const V y = x * beta;
  const V smooth = relu(y) + detail::log1p_near_zero(exp(-abs(y)));
  return select(y > threshold, x, smooth / beta);
}

// x tanh(softplus(x)) from one exp. Error: 6 ulp, or 5e-8 where that is more.
template <class V>
TAILFUSE_INLINE V mish(V x) {
  const V e = quick_exp(smaller(V(20.0f), x), 1.0f);  // Past 20 the quotient rounds to 1.
  const V n = e * (e + 2.0f);
  return x * (n / (n + 2.0f));
}

// Error: 4 ulp, or 1.5e-7 where that is more.
template <class V>
TAILFUSE_INLINE V gelu(V x) {
  return x * normal_cdf(x);
}

// GELU's derivative. Error: 4 ulp, or 1e-7 where that is more.
template <class V>
TAILFUSE_INLINE V gelu_slope(V x) {
  return x * (quick_exp(x * x, -0.5f) * 0.39894228f) + normal_cdf(x);
}

// x (1 + tanh(u)) / 2 = x sigmoid(2u). Error: 5 ulp, or 5e-8 where that is more.
template <class V>
TAILFUSE_INLINE V gelu_tanh(V x) {
  return x / (quick_exp(detail::twice_gelu_argument(x), -1.0f) + 1.0f);
}

}  // namespace tailfuse::math::ops
