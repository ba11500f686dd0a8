#include "tailfuse/floats.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace tailfuse {

Bfloat16::Bfloat16(float value) {
  const auto wide = std::bit_cast<std::uint32_t>(value);
  bits = static_cast<std::uint16_t>(std::isnan(value) ? wide >> 16 | 0x40
                                                      : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16);
}

Bfloat16::operator float() const { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

// A finite one is a whole number of steps, whose size follows from its exponent. A count of 2048
// carries into the next exponent, and past the last into that of Inf.
Float16::Float16(float value) : bits(std::signbit(value) ? 0x8000 : 0) {
  const float size = std::min(std::abs(value), 0x1p16f);
  const int exponent = std::isnan(value) ? 0 : std::ilogb(std::max(size, 0x1p-14f));
  bits |= std::isnan(value) ? 0x7E00
                            : ((exponent + 14) << 10) + std::lrint(std::ldexp(size, 10 - exponent));
}

Float16::operator float() const {
  const std::uint32_t size = bits & 0x7FFFU;
  const float wide =
      size < 0x400 ? static_cast<float>(size) * 0x1p-24f
                   : std::bit_cast<float>((size << 13) + ((size < 0x7C00 ? 112U : 224U) << 23));
  return (bits & 0x8000) != 0 ? -wide : wide;
}

}  // namespace tailfuse
