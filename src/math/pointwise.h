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

// Error: 1.5 ulp.
template <class V> TAILFUSE_INLINE V rsqrt(V x) { return 1.0f / square_root(x); }

// These round once for each arithmetic operation.
template <class V> TAILFUSE_INLINE V mul_add(V x, V scale, V shift) { return x * scale + shift; }
template <class V> TAILFUSE_INLINE V sub_mul(V x, V shift, V scale) { return (x - shift) * scale; }
// clang-format on

using math::abs;
using math::exp;
using math::log;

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

// x (1 + tanh(u)) / 2 = x sigmoid(2u). Error: 5 ulp, or 5e-8 where that is more.
template <class V>
TAILFUSE_INLINE V gelu_tanh(V x) {
  return x / (quick_exp(detail::twice_gelu_argument(x), -1.0f) + 1.0f);
}

}  // namespace tailfuse::math::ops
