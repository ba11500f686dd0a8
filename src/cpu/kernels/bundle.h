// Several vectors as one lane type. A long formula is bound by its latency unless the steps of
// independent vectors alternate, and the compiler does not arrange that by itself.
#pragma once

#include "cpu/kernels/vec.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

template <class T, int kCount>
struct Several {
  T at[kCount];
};

// body(i) for each member.
template <class Result, class Body>
TAILFUSE_INLINE Result each_of(Body body) {
  Result result;
  unrolled<sizeof result.at / sizeof result.at[0]>(
      [&](auto i) __attribute__((always_inline)) { result.at[i] = body(i); });
  return result;
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define TAILFUSE_EACH(Result, signature, member)                                          \
  TAILFUSE_INLINE friend Result signature {                                               \
    return each_of<Result>([&](int i) __attribute__((always_inline)) { return member; }); \
  }
// NOLINTEND(bugprone-macro-parentheses)

template <int kCount>
struct Bundle : Several<Vec, kCount> {
  using Masks = Several<Mask, kCount>;

  struct Bits : Several<Vec::Bits, kCount> {
    TAILFUSE_EACH(Bits, operator&(Bits a, unsigned b), a.at[i] & b)
    TAILFUSE_EACH(Bits, operator|(Bits a, unsigned b), a.at[i] | b)
    TAILFUSE_EACH(Bits, operator|(Bits a, Bits b), a.at[i] | b.at[i])
    TAILFUSE_EACH(Bits, operator+(Bits a, unsigned b), a.at[i] + b)
    TAILFUSE_EACH(Bits, operator-(Bits a, Bits b), a.at[i] - b.at[i])
    TAILFUSE_EACH(Bits, operator<<(Bits a, int b), a.at[i] << b)
    TAILFUSE_EACH(Bits, operator>>(Bits a, int b), a.at[i] >> b)
  };

  Bundle() = default;
  TAILFUSE_INLINE Bundle(float each) {
    TAILFUSE_UNROLL
    for (Vec& member : this->at) member = each;
  }

  TAILFUSE_INLINE static Bundle from_bits(Bits bits) {
    return each_of<Bundle>([&](int i) { return Vec::from_bits(bits.at[i]); });
  }

  TAILFUSE_EACH(Bundle, operator-(Bundle a), -a.at[i])
  TAILFUSE_EACH(Bundle, operator+(Bundle a, Bundle b), a.at[i] + b.at[i])
  TAILFUSE_EACH(Bundle, operator-(Bundle a, Bundle b), a.at[i] - b.at[i])
  TAILFUSE_EACH(Bundle, operator*(Bundle a, Bundle b), a.at[i] * b.at[i])
  TAILFUSE_EACH(Bundle, operator/(Bundle a, Bundle b), a.at[i] / b.at[i])
  TAILFUSE_EACH(Masks, operator<(Bundle a, Bundle b), a.at[i] < b.at[i])
  TAILFUSE_EACH(Masks, operator<=(Bundle a, Bundle b), a.at[i] <= b.at[i])
  TAILFUSE_EACH(Masks, operator>(Bundle a, Bundle b), a.at[i] > b.at[i])
  TAILFUSE_EACH(Masks, operator==(Bundle a, Bundle b), a.at[i] == b.at[i])
  TAILFUSE_EACH(Masks, operator!=(Bundle a, Bundle b), a.at[i] != b.at[i])
  TAILFUSE_EACH(Bundle, select(Masks m, Bundle a, Bundle b), select(m.at[i], a.at[i], b.at[i]))
  TAILFUSE_EACH(Bundle, smaller(Bundle a, Bundle b), smaller(a.at[i], b.at[i]))
  TAILFUSE_EACH(Bundle, larger(Bundle a, Bundle b), larger(a.at[i], b.at[i]))
  TAILFUSE_EACH(Bundle, with_nan(Masks m, Bundle a), with_nan(m.at[i], a.at[i]))
  TAILFUSE_EACH(Bundle, square_root(Bundle a), square_root(a.at[i]))
  TAILFUSE_EACH(Bits, to_bits(Bundle a), to_bits(a.at[i]))
};

#undef TAILFUSE_EACH

}  // namespace tailfuse::cpu::TAILFUSE_ISA
