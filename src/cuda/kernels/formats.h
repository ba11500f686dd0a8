// The floating types in memory. In a register each is a float.
#pragma once

#include "cuda/kernels/ptx.h"

namespace tailfuse::cuda {

// To the nearest value of that type, and a tie to the even one.
template <bool kBfloat>
TAILFUSE_INLINE unsigned short narrowed(float x) {
  return static_cast<unsigned short>(kBfloat ? ptx::to_bfloat_pair(x, 0) : ptx::to_half_pair(x, 0));
}

template <bool kBfloat>
TAILFUSE_INLINE float widened(unsigned short bits) {
  return kBfloat ? ptx::from_bits(unsigned{bits} << 16) : ptx::from_half(bits);
}

template <bool kBfloat>
TAILFUSE_INLINE float rounded_to_16_bits(float x) {
  return kBfloat ? ptx::from_bits(ptx::to_bfloat_pair(0, x)) : widened<false>(narrowed<false>(x));
}

// One element in memory.
template <Format kFormat, int kBytes = bytes_of(kFormat)>
struct Stored {
  using Raw = float;

  static TAILFUSE_INLINE Stored from(float x) { return {x}; }
  TAILFUSE_INLINE float value() const {
    return kFormat == Format::float32
               ? raw
               : rounded_to_16_bits<kFormat == Format::cast_to_bfloat16>(raw);
  }

  Raw raw;
};

template <Format kFormat>
struct Stored<kFormat, 2> {
  using Raw = unsigned short;

  static TAILFUSE_INLINE Stored from(float x) { return {narrowed<kFormat == Format::bfloat16>(x)}; }
  TAILFUSE_INLINE float value() const { return widened<kFormat == Format::bfloat16>(raw); }

  Raw raw;
};

// From memory that this kernel never writes.
template <Format kFormat, int kBytes>
TAILFUSE_INLINE float read_constant(const Stored<kFormat, kBytes>* from) {
  return Stored<kFormat, kBytes>{ptx::load_constant(&from->raw)}.value();
}

template <Format kFormat, int kBytes>
TAILFUSE_INLINE void write(Stored<kFormat, kBytes>* to, float x) {
  ptx::store(&to->raw, Stored<kFormat, kBytes>::from(x).raw);
}

// As ptx::copy_out, from floats in shared memory.
template <int kCount, Format kFormat, int kBytes>
TAILFUSE_INLINE void write_staged(bool wanted, Stored<kFormat, kBytes>* to, unsigned from) {
  if constexpr (kBytes == 4) {
    ptx::copy_out<kCount>(wanted, &to->raw, from);
  } else {
    ptx::round_out<kCount, kFormat == Format::bfloat16>(wanted, to, from);
  }
}

}  // namespace tailfuse::cuda
