// One formula for each pointwise op on integers and bools. They work in 64 bits and wrap, and a
// narrower type keeps the low bits. The caller sees to it that no divisor is 0.
#pragma once

#include "math/elementary.h"

namespace tailfuse::math::integers {

using Whole = long long;
using Bits = unsigned long long;

// clang-format off
TAILFUSE_INLINE Whole copy(Whole x) { return x; }
TAILFUSE_INLINE Whole add(Whole x, Whole y) { return Whole(Bits(x) + Bits(y)); }
TAILFUSE_INLINE Whole sub(Whole x, Whole y) { return Whole(Bits(x) - Bits(y)); }
TAILFUSE_INLINE Whole mul(Whole x, Whole y) { return Whole(Bits(x) * Bits(y)); }
TAILFUSE_INLINE Whole neg(Whole x) { return sub(0, x); }
TAILFUSE_INLINE Whole abs(Whole x) { return x < 0 ? neg(x) : x; }
TAILFUSE_INLINE Whole sign(Whole x) { return Whole(x > 0) - Whole(x < 0); }
TAILFUSE_INLINE Whole minimum(Whole x, Whole y) { return x < y ? x : y; }
TAILFUSE_INLINE Whole maximum(Whole x, Whole y) { return x > y ? x : y; }
TAILFUSE_INLINE Whole relu(Whole x) { return maximum(x, 0); }
TAILFUSE_INLINE Whole clamp(Whole x, Whole low, Whole high) { return minimum(maximum(x, low), high); }
TAILFUSE_INLINE Whole where(Whole mask, Whole x, Whole y) { return mask != 0 ? x : y; }

// The least integer over -1 would trap.
TAILFUSE_INLINE Whole trunc_divide(Whole x, Whole y) { return y == -1 ? neg(x) : x / y; }
TAILFUSE_INLINE Whole fmod(Whole x, Whole y) { return y == -1 ? 0 : x % y; }
TAILFUSE_INLINE bool rounds_up(Whole x, Whole y) { return fmod(x, y) != 0 && (x < 0) != (y < 0); }
TAILFUSE_INLINE Whole floor_divide(Whole x, Whole y) { return trunc_divide(x, y) - Whole(rounds_up(x, y)); }
TAILFUSE_INLINE Whole remainder(Whole x, Whole y) { return fmod(x, y) + (rounds_up(x, y) ? y : 0); }

TAILFUSE_INLINE Whole bitwise_and(Whole x, Whole y) { return x & y; }
TAILFUSE_INLINE Whole bitwise_or(Whole x, Whole y) { return x | y; }
TAILFUSE_INLINE Whole bitwise_xor(Whole x, Whole y) { return x ^ y; }
TAILFUSE_INLINE Whole bitwise_not(Whole x) { return ~x; }
TAILFUSE_INLINE Whole shift_left(Whole x, Whole by) { return Bits(by) < 64 ? Whole(Bits(x) << by) : 0; }
TAILFUSE_INLINE Whole shift_right(Whole x, Whole by) { return x >> (Bits(by) < 64 ? by : 63); }

// These also take floats.
template <class T> TAILFUSE_INLINE Whole equal(T x, T y) { return Whole(x == y); }
template <class T> TAILFUSE_INLINE Whole not_equal(T x, T y) { return Whole(x != y); }
template <class T> TAILFUSE_INLINE Whole less(T x, T y) { return Whole(x < y); }
template <class T> TAILFUSE_INLINE Whole less_equal(T x, T y) { return Whole(x <= y); }
template <class T> TAILFUSE_INLINE Whole greater(T x, T y) { return Whole(x > y); }
template <class T> TAILFUSE_INLINE Whole greater_equal(T x, T y) { return Whole(x >= y); }
// clang-format on

// With a negative exponent, the true power is cut towards 0.
TAILFUSE_INLINE Whole pow(Whole x, Whole y) {
  if (y < 0 && x != 1 && x != -1) return 0;
  Whole result = 1;
  for (Bits rest = Bits(y); rest != 0; rest >>= 1, x = mul(x, x)) {
    if ((rest & 1) != 0) result = mul(result, x);
  }
  return result;
}

// Towards 0. What does not fit `bits`, and NaN, give the least integer, as on x86.
TAILFUSE_INLINE Whole from_float(float x, int bits) {
  const Bits limit = Bits(1) << (bits - 1);
  return x > -float(limit) && x < float(limit) ? Whole(x) : Whole(0 - limit);
}

}  // namespace tailfuse::math::integers
