// A thin SIMD type over the compiler's vector extensions.
//
// The build defines TAILFUSE_ISA, the namespace of this copy of the kernels, and TAILFUSE_WIDTH.
// Everything compiled for one instruction set has to stay in its namespace: the linker keeps one
// copy of each inline function, and might keep one that the CPU cannot run.
#pragma once

#if defined(__AVX__)
#include <immintrin.h>
#endif

#include <cstdint>
#include <utility>

#include "cpu/kernels/kernels.h"
#include "math/elementary.h"

// GCC leaves an array of accumulators in memory unless every loop over it is unrolled.
#define TAILFUSE_UNROLL _Pragma("GCC unroll 32")

// Defines this instruction set's table of kernels, from its fields.
#define TAILFUSE_TABLE(Table, ...)                       \
  namespace tailfuse::cpu {                              \
  template <>                                            \
  const Table& table_for<Table>(On<Isa::TAILFUSE_ISA>) { \
    using namespace TAILFUSE_ISA;                        \
    static constexpr Table kTable{__VA_ARGS__};          \
    return kTable;                                       \
  }                                                      \
  }

namespace tailfuse::cpu::TAILFUSE_ISA {

using Index = std::int64_t;

inline constexpr int kWidth = TAILFUSE_WIDTH;
inline constexpr int kVecsPerCell = kCell / kWidth;
// Floats to prefetch ahead in a long row. The hardware's own prefetcher stops at each page.
inline constexpr Index kAhead = 512;

using Floats = float __attribute__((vector_size(kWidth * 4)));
typedef float LooseFloats
    __attribute__((vector_size(kWidth * 4), aligned(4)));  // NOLINT: no alias keeps the alignment.
using Mask = std::int32_t __attribute__((vector_size(kWidth * 4)));
using Doubles = double __attribute__((vector_size(kWidth * 4)));

template <int kIndex>
using Constant = std::integral_constant<int, kIndex>;

template <int kCount, class Body>
TAILFUSE_INLINE void unrolled(Body body) {
  [&]<int... kI>(std::integer_sequence<int, kI...>) __attribute__((always_inline)) {
    (body(Constant<kI>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

template <class Raw>
TAILFUSE_INLINE Raw load_raw(const float* from) {
  Raw raw;
  __builtin_memcpy(&raw, from, sizeof raw);
  return raw;
}

template <class Raw>
TAILFUSE_INLINE void store_raw(float* to, Raw raw) {
  __builtin_memcpy(to, &raw, sizeof raw);
}

struct Vec {
  using Bits = std::uint32_t __attribute__((vector_size(kWidth * 4)));

  Floats raw;

  Vec() = default;
  TAILFUSE_INLINE Vec(Floats lanes) : raw(lanes) {}
  TAILFUSE_INLINE Vec(float each) : raw(each - Floats{}) {}  // Subtracting zero changes no float.

  TAILFUSE_INLINE static Vec load(const float* from) { return load_raw<Floats>(from); }
  // Unlike after a memcpy, the compiler knows that pointers and counters are as they were.
  TAILFUSE_INLINE void store(float* to) const { *reinterpret_cast<LooseFloats*>(to) = raw; }
  TAILFUSE_INLINE static Vec from_bits(Bits bits) { return reinterpret_cast<Floats>(bits); }
};

// clang-format off
TAILFUSE_INLINE Vec operator-(Vec a) { return -a.raw; }
TAILFUSE_INLINE Vec operator+(Vec a, Vec b) { return a.raw + b.raw; }
TAILFUSE_INLINE Vec operator-(Vec a, Vec b) { return a.raw - b.raw; }
TAILFUSE_INLINE Vec operator*(Vec a, Vec b) { return a.raw * b.raw; }
TAILFUSE_INLINE Vec operator/(Vec a, Vec b) { return a.raw / b.raw; }
TAILFUSE_INLINE Mask operator<(Vec a, Vec b) { return a.raw < b.raw; }
TAILFUSE_INLINE Mask operator<=(Vec a, Vec b) { return a.raw <= b.raw; }
TAILFUSE_INLINE Mask operator>(Vec a, Vec b) { return a.raw > b.raw; }
TAILFUSE_INLINE Mask operator==(Vec a, Vec b) { return a.raw == b.raw; }
TAILFUSE_INLINE Mask operator!=(Vec a, Vec b) { return a.raw != b.raw; }
TAILFUSE_INLINE Vec select(Mask mask, Vec a, Vec b) { return mask ? a.raw : b.raw; }
TAILFUSE_INLINE Vec::Bits to_bits(Vec a) { return reinterpret_cast<Vec::Bits>(a.raw); }
// clang-format on

// GCC compiles the portable form to a compare and a blend when one operand is a constant. Without a
// mask, GCC 12 warns of its own header.
#if defined(__AVX512F__) && TAILFUSE_WIDTH == 16
TAILFUSE_INLINE Vec smaller(Vec a, Vec b) { return _mm512_maskz_min_ps(0xFFFF, a.raw, b.raw); }
TAILFUSE_INLINE Vec larger(Vec a, Vec b) { return _mm512_maskz_max_ps(0xFFFF, a.raw, b.raw); }
#elif defined(__AVX__) && TAILFUSE_WIDTH == 8
TAILFUSE_INLINE Vec smaller(Vec a, Vec b) { return __builtin_ia32_minps256(a.raw, b.raw); }
TAILFUSE_INLINE Vec larger(Vec a, Vec b) { return __builtin_ia32_maxps256(a.raw, b.raw); }
#else
TAILFUSE_INLINE Vec smaller(Vec a, Vec b) { return a.raw < b.raw ? a.raw : b.raw; }
TAILFUSE_INLINE Vec larger(Vec a, Vec b) { return a.raw > b.raw ? a.raw : b.raw; }
#endif

// A store to an aligned place that goes past the caches, and spares reading the line first. Other
// threads see it after a locked instruction, with which each stage and each call ends.
TAILFUSE_INLINE void stream(float* to, Vec x) {
#if defined(__AVX512F__) && TAILFUSE_WIDTH == 16
  _mm512_stream_ps(to, x.raw);
#elif defined(__AVX__) && TAILFUSE_WIDTH == 8
  _mm256_stream_ps(to, x.raw);
#else
  x.store(to);
#endif
}

// On Zen 4, AVX-512's broadcast of a float takes a slot of an arithmetic unit, and that of an
// integer does not.
TAILFUSE_INLINE Vec broadcast(const float* from) {
#if defined(__AVX512F__) && TAILFUSE_WIDTH == 16
  Floats lanes;
  asm volatile("vpbroadcastd %1, %0" : "=v"(lanes) : "m"(*from));
  return lanes;
#else
  return *from;
#endif
}

// Has the value computed by here. GCC would otherwise load all operands first, and spill them.
TAILFUSE_INLINE void settle([[maybe_unused]] Vec& x) {
#if defined(__AVX512F__) || (defined(__AVX__) && TAILFUSE_WIDTH == 8)
  asm volatile("" : "+v"(x.raw));
#endif
}

// Reads no more than `count` floats, which may be any number. Further lanes are 0.
TAILFUSE_INLINE Vec load_first(const float* from, Index count) {
#if defined(__AVX512F__) && TAILFUSE_WIDTH == 16
  return _mm512_maskz_loadu_ps(count >= kWidth ? 0xFFFF : count > 0 ? (1 << count) - 1 : 0, from);
#else
  Floats lanes{};
  if (count > 0) __builtin_memcpy(&lanes, from, (count < kWidth ? count : kWidth) * sizeof(float));
  return lanes;
#endif
}

// A mask's lanes are all ones, which is a NaN.
TAILFUSE_INLINE Vec with_nan(Mask mask, Vec a) {
  if constexpr (kWidth == kCell)
    return select(mask, __builtin_nanf(""), a);  // AVX-512 has mask registers.
  return Vec::from_bits(to_bits(a) | reinterpret_cast<Vec::Bits>(mask));
}

// `x`, but NaN where any of the four others is. One comparison tests two of them.
TAILFUSE_INLINE Vec with_nans_of(Vec a, Vec b, Vec c, Vec d, Vec x) {
#if defined(__AVX512F__) && TAILFUSE_WIDTH == 16
  const __mmask16 numbers = _mm512_mask_cmp_ps_mask(_mm512_cmp_ps_mask(a.raw, b.raw, _CMP_ORD_Q),
                                                    c.raw, d.raw, _CMP_ORD_Q);
  return _mm512_mask_mov_ps(_mm512_set1_ps(__builtin_nanf("")), numbers, x.raw);
#elif defined(__AVX__) && TAILFUSE_WIDTH == 8
  return _mm256_or_ps(x.raw, _mm256_or_ps(_mm256_cmp_ps(a.raw, b.raw, _CMP_UNORD_Q),
                                          _mm256_cmp_ps(c.raw, d.raw, _CMP_UNORD_Q)));
#else
  return with_nan((a != a) | (b != b) | (c != c) | (d != d), x);
#endif
}

TAILFUSE_INLINE Vec square_root(Vec a) {
  for (int i = 0; i < kWidth; ++i) a.raw[i] = __builtin_sqrtf(a.raw[i]);
  return a;
}

TAILFUSE_INLINE bool holds_everywhere(Mask mask) {
  int all = -1;
  for (int i = 0; i < kWidth; ++i) all &= mask[i];
  return all != 0;
}

// Which lanes of the vector that starts at `lane` lie in [begin, end).
TAILFUSE_INLINE Mask lanes_within(Index lane, Index begin, Index end) {
  Mask own{};
  for (int i = 0; i < kWidth; ++i) own[i] = i;
  const auto low = static_cast<std::int32_t>(begin > lane ? begin - lane : 0);
  const auto high = static_cast<std::int32_t>(end - lane < kWidth ? end - lane : kWidth);
  return (own >= low) & (own < high);
}

// Lane i holds a part of the sum over the lanes of at(first + i % kCount).
template <int kCount, class At>
TAILFUSE_INLINE Vec lane_totals(At at, int first) {
  if constexpr (kCount == 1) {
    return at(first);
  } else {
    constexpr int kHalf = kCount / 2;
    const Floats a = lane_totals<kHalf>(at, first).raw;
    const Floats b = lane_totals<kHalf>(at, first + kHalf).raw;
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
      return __builtin_shufflevector(a, b, (kLane + ((kLane & kHalf) != 0 ? kWidth : 0))...) +
             __builtin_shufflevector(a, b,
                                     ((kLane ^ kHalf) + ((kLane & kHalf) != 0 ? kWidth : 0))...);
    }(std::make_integer_sequence<int, kWidth>{});
  }
}

// A kernel's share of prefetching.
class Ahead {
 public:
  TAILFUSE_INLINE explicit Ahead(const Plane& plane)
      : at_(plane.ahead), step_(plane.ahead_per_cell) {}

  template <int kCells>
  TAILFUSE_INLINE void pass() {
    if (at_ == nullptr) return;
    TAILFUSE_UNROLL
    for (int i = 0; i < kCells; ++i, at_ += step_) __builtin_prefetch(at_, 0, 2);
  }

 private:
  const float* at_;
  Index step_;
};

// A float64 sum for each lane of a Vec. Empty braces make it 0.
class WideSum {
 public:
  TAILFUSE_INLINE void add(Vec x) {
    const auto wide = __builtin_convertvector(x.raw, Whole);
    [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
      low_ += __builtin_shufflevector(wide, wide, kLane...);
      high_ += __builtin_shufflevector(wide, wide, (kLane + kWidth / 2)...);
    }(std::make_integer_sequence<int, kWidth / 2>{});
  }

  TAILFUSE_INLINE Vec times(double scale) const {
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
      return __builtin_shufflevector(__builtin_convertvector(low_ * scale, Half),
                                     __builtin_convertvector(high_ * scale, Half), kLane...);
    }(std::make_integer_sequence<int, kWidth>{});
  }

  TAILFUSE_INLINE double total() const {
    const Doubles both = low_ + high_;
    double sum = both[0];
    for (int i = 1; i < kWidth / 2; ++i) sum += both[i];
    return sum;
  }

 private:
  using Whole = double __attribute__((vector_size(kWidth * 8)));
  using Half = float __attribute__((vector_size(kWidth * 2)));

  Doubles low_;
  Doubles high_;
};

}  // namespace tailfuse::cpu::TAILFUSE_ISA
