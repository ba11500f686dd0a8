// The formulas of src/math that a GPU has better instructions for. Each takes the place of the
// general one, and keeps its NaN and Inf. tanh.approx is not used: it has only 11 bits.
#pragma once

#include "cuda/kernels/formats.h"
#include "cuda/kernels/real.h"

namespace tailfuse::cuda {

// exp(rate x), for use beside a 1.
TAILFUSE_INLINE Real quick_exponential(Real x, float rate) {
  return ptx::quick_power_of_two(x.value * (rate * math::detail::kLog2E));
}

// For a value that a step such as a floor follows. Each is exact wherever a float holds the result,
// and none calls a subroutine.
namespace exact {

// One step of Newton's method, unless it meets Inf or NaN.
TAILFUSE_INLINE Real refined(float guess, float residual, float slope) {
  const float better = guess + ptx::divide(residual, slope);
  return residual != 0 && is_finite(better) ? better : guess;
}

TAILFUSE_INLINE Real mul(Real x, Real y) { return ptx::multiply(x.value, y.value); }

TAILFUSE_INLINE Real div(Real x, Real y) {
  const float guess = ptx::divide(x.value, y.value);
  return refined(guess, ptx::multiply_add(-guess, y.value, x.value), y.value);
}

TAILFUSE_INLINE Real sqrt(Real x) {
  const float guess = ptx::square_root(x.value);
  return refined(guess, ptx::multiply_add(-guess, guess, x.value), 2 * guess);
}

}  // namespace exact
}  // namespace tailfuse::cuda

namespace tailfuse::math {

// Relative error: 3e-7 + 1e-7 |x|.
template <>
TAILFUSE_INLINE cuda::Real exp(cuda::Real x) {
  return cuda::ptx::power_of_two(x.value * detail::kLog2E);
}

template <>
TAILFUSE_INLINE cuda::Real abs(cuda::Real x) {
  return cuda::ptx::absolute(x.value);
}

template <>
TAILFUSE_INLINE cuda::Real normal_cdf(cuda::Real x) {
  const cuda::Real tail = cuda::ptx::quick_power_of_two(detail::log2_normal_tail(x).value);
  return select(x < 0.0f, tail, 1.0f - tail);
}

namespace ops {

template <>
TAILFUSE_INLINE cuda::Real minimum(cuda::Real x, cuda::Real y) {
  return cuda::Min::combine(x.value, y.value);
}

template <>
TAILFUSE_INLINE cuda::Real maximum(cuda::Real x, cuda::Real y) {
  return cuda::Max::combine(x.value, y.value);
}

template <>
TAILFUSE_INLINE cuda::Real relu(cuda::Real x) {
  return cuda::Max::combine(x.value, 0);
}

template <>
TAILFUSE_INLINE cuda::Real to_bfloat16(cuda::Real x) {
  return cuda::rounded_to_16_bits<true>(x.value);
}

template <>
TAILFUSE_INLINE cuda::Real to_float16(cuda::Real x) {
  return cuda::rounded_to_16_bits<false>(x.value);
}

template <>
TAILFUSE_INLINE cuda::Real rsqrt(cuda::Real x) {
  return cuda::ptx::inverse_root(x.value);
}

template <>
TAILFUSE_INLINE cuda::Real trunc_divide(cuda::Real x, cuda::Real y) {
  return trunc(cuda::exact::div(x, y));
}

template <>
TAILFUSE_INLINE cuda::Real sigmoid(cuda::Real x) {
  return cuda::ptx::quick_reciprocal(cuda::quick_exponential(x, -1).value + 1);
}

template <>
TAILFUSE_INLINE cuda::Real silu(cuda::Real x) {
  return x * sigmoid(x);
}

// Near 0 the difference would cancel, so two terms of the series take over. Relative error: 5e-6.
template <>
TAILFUSE_INLINE cuda::Real tanh(cuda::Real x) {
  const cuda::Real square = x * x;
  const cuda::Real mean = cuda::quick_exponential(x, 2) * 0.5f + 0.5f;
  return select(square < 0.005f, x * (square * -0.33281f + 1.0f),
                1.0f - cuda::ptx::quick_reciprocal(mean.value));
}

template <>
TAILFUSE_INLINE cuda::Real mish(cuda::Real x) {
  const cuda::Real e = cuda::quick_exponential(minimum(x, cuda::Real(20.0f)), 1);
  const cuda::Real n = e * (e + 2.0f);
  return x * (n * cuda::ptx::quick_reciprocal(n.value + 2));
}

template <>
TAILFUSE_INLINE cuda::Real gelu_tanh(cuda::Real x) {
  return x * sigmoid(detail::twice_gelu_argument(x));
}

}  // namespace ops
}  // namespace tailfuse::math
