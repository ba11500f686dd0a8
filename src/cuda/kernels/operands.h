// From float32 to what tensor cores multiply.
#pragma once

#include "cuda/kernels/basics.h"
#include "cuda/kernels/real.h"

// Offsets within a tile are 32-bit on purpose, for a GPU multiplies those faster.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)
namespace tailfuse::cuda {

template <Rounding kRounding>
TAILFUSE_INLINE float rounded(float x) {
  if constexpr (kRounding == Rounding::none) return x;
  const unsigned bits = ptx::to_bits(x);
  const unsigned carry = kRounding == Rounding::even   ? 0xFFF + (bits >> 13 & 1)
                         : kRounding == Rounding::away ? 0x1000
                                                       : 0;
  return is_finite(x) ? ptx::from_bits((bits + carry) & ~0x1FFFU) : x;
}

// Calls write(part, cell). A rounded operand is one float16, which has TF32's 11 bits. Any other
// is a bfloat16 and a second one for what that leaves over.
template <Rounding kRounding, class Write>
TAILFUSE_INLINE void convert(const float (&x)[kOctet], Write write) {
  Cell cells[2];
  TAILFUSE_UNROLL
  for (int i = 0; i < kOctet / 2; ++i) {
    const float low = x[2 * i];
    const float high = x[2 * i + 1];
    if constexpr (kRounding == Rounding::none) {
      const unsigned pair = cells[0].pairs[i] = ptx::to_bfloat_pair(low, high);
      cells[1].pairs[i] = ptx::to_bfloat_pair(low - ptx::from_bits(pair << 16),
                                              high - ptx::from_bits(pair & 0xFFFF0000));
    } else if constexpr (kRounding == Rounding::even) {
      cells[0].pairs[i] = ptx::to_half_pair(low, high);
    } else {
      cells[0].pairs[i] = ptx::to_half_pair(rounded<kRounding>(low), rounded<kRounding>(high));
    }
  }
  write(0, cells[0]);
  if constexpr (kRounding == Rounding::none) write(1, cells[1]);
}

// Whether unscaled operands whose largest magnitude is `largest` survive `convert`.
template <Rounding kRounding>
TAILFUSE_INLINE bool is_in_range(unsigned largest) {
  constexpr unsigned kLargestBfloat = 0x7F7F0000;
  constexpr unsigned kLargestHalf = 0x477FE000;
  constexpr unsigned kSmallest = (127 - 10) << 23;
  if constexpr (kRounding == Rounding::none) return largest <= kLargestBfloat;
  return largest == 0 || (largest >= kSmallest && largest <= kLargestHalf);
}

// The power of two that a row is divided by before it becomes float16, which puts its largest
// magnitude in [2^14, 2^15). NaN marks a row that tensor cores cannot take.
template <Rounding kRounding>
TAILFUSE_INLINE float row_scale(unsigned largest) {
  if (!is_in_range<Rounding::none>(largest)) return ptx::from_bits(0x7FFFFFFF);
  if constexpr (kRounding == Rounding::none) return 1;
  return ptx::from_bits((most(largest >> 23, 15U) - 14) << 23);
}

// 1 / scale, exactly.
TAILFUSE_INLINE float inverse_scale(float scale) {
  return ptx::from_bits((254U << 23) - ptx::to_bits(scale));
}

}  // namespace tailfuse::cuda
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
