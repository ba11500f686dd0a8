// One float as the lane type that the formulas of src/math ask for, and the ways to reduce many.
#pragma once

#include "cuda/kernels/ptx.h"
#include "math/pointwise.h"

namespace tailfuse::cuda {

namespace ops = math::ops;

struct Real {
  using Bits = unsigned;

  Real() = default;
  TAILFUSE_INLINE Real(float x) : value(x) {}
  static TAILFUSE_INLINE Real from_bits(Bits bits) { return ptx::from_bits(bits); }

  float value;
};

// clang-format off
TAILFUSE_INLINE Real operator-(Real x) { return -x.value; }
TAILFUSE_INLINE Real operator+(Real x, Real y) { return x.value + y.value; }
TAILFUSE_INLINE Real operator-(Real x, Real y) { return x.value - y.value; }
TAILFUSE_INLINE Real operator*(Real x, Real y) { return x.value * y.value; }
TAILFUSE_INLINE Real operator/(Real x, Real y) { return ptx::divide(x.value, y.value); }
TAILFUSE_INLINE bool operator<(Real x, Real y) { return x.value < y.value; }
TAILFUSE_INLINE bool operator<=(Real x, Real y) { return x.value <= y.value; }
TAILFUSE_INLINE bool operator>(Real x, Real y) { return x.value > y.value; }
TAILFUSE_INLINE bool operator>=(Real x, Real y) { return x.value >= y.value; }
TAILFUSE_INLINE bool operator==(Real x, Real y) { return x.value == y.value; }
TAILFUSE_INLINE bool operator!=(Real x, Real y) { return x.value != y.value; }
TAILFUSE_INLINE unsigned to_bits(Real x) { return ptx::to_bits(x.value); }
TAILFUSE_INLINE Real select(bool mask, Real x, Real y) { return mask ? x.value : y.value; }
TAILFUSE_INLINE Real smaller(Real x, Real y) { return select(x < y, x, y); }
TAILFUSE_INLINE Real larger(Real x, Real y) { return select(x > y, x, y); }
TAILFUSE_INLINE Real with_nan(bool mask, Real x) { return select(mask, Real::from_bits(0x7FFFFFFF), x); }
TAILFUSE_INLINE Real square_root(Real x) { return ptx::square_root(x.value); }
TAILFUSE_INLINE Real sine(Real x) { return sinf(x.value); }
TAILFUSE_INLINE Real cosine(Real x) { return cosf(x.value); }
TAILFUSE_INLINE Real power(Real x, Real y) { return powf(x.value, y.value); }
TAILFUSE_INLINE Real modulo(Real x, Real y) { return fmodf(x.value, y.value); }
// clang-format on

// The formulas find this one in place of their own, as it takes half the instructions.
TAILFUSE_INLINE Real bounded(Real x, float low, float high) {
  return ptx::min_or_nan(ptx::max_or_nan(x.value, low), high);
}

inline constexpr unsigned kInfinityBits = 0x7F800000;

// As integers these are ordered like |x|, with NaN above Inf.
TAILFUSE_INLINE unsigned magnitude(float x) { return ptx::to_bits(x) & 0x7FFFFFFF; }
TAILFUSE_INLINE bool is_finite(float x) { return magnitude(x) < kInfinityBits; }

// What a sum of exp is taken about: an infinite maximum would turn its own term into NaN.
TAILFUSE_INLINE float finite_or_zero(float x) { return is_finite(x) ? x : 0.0f; }

// `Total` is what a reduction of any length accumulates in.
struct Sum {
  using Total = double;
  static TAILFUSE_INLINE float identity() { return 0; }
  template <class T>
  static TAILFUSE_INLINE T combine(T x, T y) {
    return x + y;
  }
};

struct Max {
  using Total = float;
  static TAILFUSE_INLINE float identity() { return -ptx::from_bits(kInfinityBits); }
  static TAILFUSE_INLINE float combine(float x, float y) { return ptx::max_or_nan(x, y); }
};

struct Min {
  using Total = float;
  static TAILFUSE_INLINE float identity() { return ptx::from_bits(kInfinityBits); }
  static TAILFUSE_INLINE float combine(float x, float y) { return ptx::min_or_nan(x, y); }
};

// Reduces across the lanes whose numbers differ only in the bits from `kFirst` up to below `kEnd`.
template <class Reducer, int kFirst, int kEnd, class T>
TAILFUSE_INLINE T reduce_lanes(T x) {
  TAILFUSE_UNROLL
  for (int mask = kFirst; mask < kEnd; mask *= 2)
    x = Reducer::combine(x, ptx::shuffle_xor(x, mask));
  return x;
}

}  // namespace tailfuse::cuda
