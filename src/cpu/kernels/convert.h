// load_raw and store_raw for the types of 16 bits. A vector may have any width from one float up.
// NaN, Inf and subnormals are kept, and a store rounds to the nearest value, or else the even one.
#pragma once

#include "cpu/kernels/vec.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

// NOLINTBEGIN(modernize-use-using): GCC ignores the attribute in an alias.
template <int kCount>
struct Run {
  typedef float Raw __attribute__((vector_size(kCount * 4)));
  typedef std::uint32_t Wide __attribute__((vector_size(kCount * 4)));
  typedef std::uint16_t Short __attribute__((vector_size(kCount * 2)));
};
// NOLINTEND(modernize-use-using)

template <class Raw>
using RunOf = Run<sizeof(Raw) / sizeof(float)>;

// Each in the low half of a lane. GCC 12 makes several instructions of the portable forms.
template <class Raw>
TAILFUSE_INLINE typename RunOf<Raw>::Wide load_shorts(const void* from) {
  using Wide = typename RunOf<Raw>::Wide;
  typename RunOf<Raw>::Short bits;
  __builtin_memcpy(&bits, from, sizeof bits);
#if defined(__AVX512F__)
  if constexpr (sizeof(Raw) == 64)
    return reinterpret_cast<Wide>(
        _mm512_maskz_cvtepu16_epi32(0xFFFF, reinterpret_cast<__m256i>(bits)));
#endif
#if defined(__AVX2__)
  if constexpr (sizeof(Raw) == 32)
    return reinterpret_cast<Wide>(_mm256_cvtepu16_epi32(reinterpret_cast<__m128i>(bits)));
  if constexpr (sizeof(Raw) == 16)
    return reinterpret_cast<Wide>(_mm_cvtepu16_epi32(_mm_loadu_si64(from)));
#endif
  return __builtin_convertvector(bits, Wide);
}

template <class Raw>
TAILFUSE_INLINE typename RunOf<Raw>::Short low_halves(typename RunOf<Raw>::Wide bits) {
  using Short = typename RunOf<Raw>::Short;
#if defined(__AVX512F__)
  if constexpr (sizeof(Raw) == 64)
    return reinterpret_cast<Short>(
        _mm512_maskz_cvtepi32_epi16(0xFFFF, reinterpret_cast<__m512i>(bits)));
#endif
#if defined(__AVX2__)
  if constexpr (sizeof(Raw) == 32) {
    const auto both = reinterpret_cast<__m256i>(bits);
    return reinterpret_cast<Short>(
        _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
  }
#endif
  return __builtin_convertvector(bits, Short);
}

template <class Raw>
TAILFUSE_INLINE Raw load_raw(const Bfloat16* from) {
  return reinterpret_cast<Raw>(load_shorts<Raw>(from) << 16);
}

template <class Raw>
TAILFUSE_INLINE Raw load_raw(const Float16* from) {
#if defined(__F16C__)
  const auto* const vector = reinterpret_cast<const __m128i_u*>(from);
  if constexpr (sizeof(Raw) == 16) return _mm_cvtph_ps(_mm_loadu_si64(from));
  if constexpr (sizeof(Raw) == 32) return _mm256_cvtph_ps(_mm_loadu_si128(vector));
#endif
#if defined(__AVX512F__)
  if constexpr (sizeof(Raw) == 64)
    return _mm512_maskz_cvtph_ps(0xFFFF,
                                 _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(from)));
#endif
  const auto bits = load_shorts<Raw>(from);
  const auto size = (bits & 0x7FFF) << 13;
  // A subnormal gets a leading 1, which a subtraction takes away again.
  const auto subnormal =
      reinterpret_cast<decltype(size + 0)>(reinterpret_cast<Raw>(size + (113U << 23)) - 0x1p-14f);
  const auto normal = size < 31U << 23 ? size + (112U << 23) : size + (224U << 23);
  return reinterpret_cast<Raw>((size < 1U << 23 ? subnormal : normal) | (bits & 0x8000) << 16);
}

// The high half of each lane is the result.
template <class Raw>
TAILFUSE_INLINE typename RunOf<Raw>::Wide rounded_in_high_halves(Raw raw) {
  const auto bits = reinterpret_cast<typename RunOf<Raw>::Wide>(raw);
  return raw == raw ? bits + 0x7FFF + (bits >> 16 & 1)
                    : bits | 0x400000;  // NOLINT(misc-redundant-expression)
}

// AVX512-BF16 has an instruction for this, but that flushes subnormals.
template <class Raw>
TAILFUSE_INLINE typename RunOf<Raw>::Short narrowed(Raw raw, Bfloat16*) {
  return low_halves<Raw>(rounded_in_high_halves(raw) >> 16);
}

template <class Raw>
TAILFUSE_INLINE typename RunOf<Raw>::Short narrowed(Raw raw, Float16*) {
  using Wide = typename RunOf<Raw>::Wide;
#if defined(__F16C__)
  using Short = typename RunOf<Raw>::Short;
  if constexpr (sizeof(Raw) == 16)
    return reinterpret_cast<Short>(_mm_cvtps_ph(raw, _MM_FROUND_TO_NEAREST_INT)[0]);
  if constexpr (sizeof(Raw) == 32)
    return reinterpret_cast<Short>(_mm256_cvtps_ph(raw, _MM_FROUND_TO_NEAREST_INT));
#endif
#if defined(__AVX512F__)
  if constexpr (sizeof(Raw) == 64)
    return reinterpret_cast<Short>(_mm512_maskz_cvtps_ph(0xFFFF, raw, _MM_FROUND_TO_NEAREST_INT));
#endif
  const auto bits = reinterpret_cast<Wide>(raw);
  const Wide size = bits & 0x7FFFFFFF;
  // Beside one half, a float's last bit is that of a subnormal.
  const Wide subnormal = reinterpret_cast<Wide>(reinterpret_cast<Raw>(size) + 0.5f) & 0x7FF;
  const Wide normal = (size - (112U << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  const Wide special = size > 255U << 23 ? Wide{} + 0x7E00 : Wide{} + 0x7C00;
  const Wide finite = size < 113U << 23 ? subnormal : normal;
  return low_halves<Raw>((size < 143U << 23 ? finite : special) | (bits >> 16 & 0x8000));
}

template <class Raw, class Stored>
  requires(sizeof(Stored) == 2)
TAILFUSE_INLINE void store_raw(Stored* to, Raw raw) {
  const auto bits = narrowed(raw, to);
  __builtin_memcpy(to, &bits, sizeof bits);
}

template <int kCount, class To, class From>
TAILFUSE_INLINE void move_run(To* to, const From* from) {
  store_raw(to, load_raw<typename Run<kCount>::Raw>(from));
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
