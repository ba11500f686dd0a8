// The two floating types of 16 bits. They are for storage, and have no arithmetic.
#pragma once

#include <cstdint>

namespace tailfuse {

// A float is rounded to the nearest value, and a tie to the even one.
struct Bfloat16 {
  Bfloat16() = default;
  explicit Bfloat16(float value);
  explicit operator float() const;

  std::uint16_t bits;
};

struct Float16 {
  Float16() = default;
  explicit Float16(float value);
  explicit operator float() const;

  std::uint16_t bits;
};

}  // namespace tailfuse
