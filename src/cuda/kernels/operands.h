// From float32 to what tensor cores multiply.
#pragma once

#include "cuda/kernels/activations.h"
#include "cuda/kernels/basics.h"

// Offsets within a tile are 32-bit on purpose, for a GPU multiplies those faster.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)
namespace tailfuse::cuda {

template <Rounding kRounding>
TAILFUSE_INLINE float rounded(float x) {
  if constexpr (kRounding == Rounding::none) return x;
  if constexpr (kRounding >= Rounding::bfloat16)
    return rounded_to_16_bits<kRounding == Rounding::bfloat16>(x);
  const unsigned bits = ptx::to_bits(x);
  const unsigned carry = kRounding == Rounding::even   ? 0xFFF + (bits >> 13 & 1)
                         : kRounding == Rounding::away ? 0x1000
                                                       : 0;
  return is_finite(x) ? ptx::from_bits((bits + carry) & ~0x1FFFU) : x;
}

// One float16 has TF32's 11 bits. A split operand is a bfloat16 and a second one for what that
// leaves over. `parts` gets two operands in each word.
template <Pipeline kPipe>
TAILFUSE_INLINE void convert_pair(float low, float high, unsigned (&parts)[2]) {
  if constexpr (kPipe.split || (kPipe.scales() && kPipe.rounding != Rounding::even)) {
    low = rounded<kPipe.rounding>(low);
    high = rounded<kPipe.rounding>(high);
  }
  if constexpr (kPipe.split) {
    parts[0] = ptx::to_bfloat_pair(low, high);
    parts[1] = ptx::to_bfloat_pair(low - ptx::from_bits(parts[0] << 16),
                                   high - ptx::from_bits(parts[0] & 0xFFFF0000));
  } else {
    parts[0] = parts[1] =
        kPipe.takes_bfloat() ? ptx::to_bfloat_pair(low, high) : ptx::to_half_pair(low, high);
  }
}

// Calls write(part, packet).
template <Pipeline kPipe, class Write>
TAILFUSE_INLINE void convert(const float (&x)[kOctet], Write write) {
  Packet packets[2];
  TAILFUSE_UNROLL
  for (int i = 0; i < kOctet / 2; ++i) {
    unsigned parts[2];
    convert_pair<kPipe>(x[2 * i], x[2 * i + 1], parts);
    packets[0].pairs[i] = parts[0];
    packets[1].pairs[i] = parts[1];
  }
  write(0, packets[0]);
  if constexpr (kPipe.split) write(1, packets[1]);
}

// Whether operands survived `convert`, given the largest of their first parts. If that is under
// 2^-10, float16's subnormal numbers have cost the others too much.
template <bool kSplit>
TAILFUSE_INLINE bool is_in_range(unsigned largest_part) {
  return kSplit ? largest_part < 0x7F80 : largest_part >= 0x1400 && largest_part < 0x7C00;
}

TAILFUSE_INLINE float not_a_number() { return ptx::from_bits(0x7FFFFFFF); }

// The power of two that a row is divided by before it becomes float16, which puts its largest
// magnitude in [2^14, 2^15). NaN marks a row that tensor cores cannot take. Any other
// gets 1 if it is `kUnscaled`.
template <bool kUnscaled>
TAILFUSE_INLINE float row_scale(unsigned largest) {
  constexpr unsigned kLargestBfloat = 0x7F7F0000;
  constexpr unsigned kLargestScaled = (127 + 76) << 23;  // The product of two scales is finite.
  if (largest > (kUnscaled ? kLargestBfloat : kLargestScaled)) return not_a_number();
  if constexpr (kUnscaled) return 1;
  return ptx::from_bits((most(largest >> 23, 15U) - 14) << 23);
}

// The same for one chunk of a patch, whose largest magnitude it puts in [2^7, 2^15). It is a power
// of 2^8, so that most chunks agree with their neighbours. Sums must survive the move from any
// scale to any other, so past 2^56 and 2^-56 it is NaN.
TAILFUSE_INLINE float chunk_scale(unsigned largest) {
  if (largest == 0) return 1;
  const int exponent = (static_cast<int>(largest >> 23) - 127 - 7) & ~7;
  return exponent < -56 || exponent > 56 ? not_a_number() : ptx::from_bits((exponent + 127) << 23);
}

// 1 / scale, exactly. NaN stays NaN.
TAILFUSE_INLINE float inverse_scale(float scale) {
  return is_finite(scale) ? ptx::from_bits((254U << 23) - ptx::to_bits(scale)) : scale;
}

}  // namespace tailfuse::cuda
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
