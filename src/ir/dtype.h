// The element types: their names and sizes, and a way from a Dtype to a C++ type.
#pragma once

#include <array>
#include <ostream>
#include <string_view>

#include "base/sizes.h"

namespace tailfuse {

struct DtypeInfo {
  Dtype dtype;
  const char* name;  // As in NumPy.
  const char* in_text;
  const char* in_safetensors;
  Index bytes;
  double least;  // Of the numbers that may stand for a value of it.
  double most;
};

inline constexpr double kLargestExactInteger = 0x1p53;

// In the order of the enum.
inline constexpr std::array kDtypes = std::to_array<DtypeInfo>({
    {Dtype::float32, "float32", "f32", "F32", 4, 0, 0},
    {Dtype::int64, "int64", "i64", "I64", 8, -kLargestExactInteger, kLargestExactInteger},
    {Dtype::int32, "int32", "i32", "I32", 4, -0x1p31, 0x1p31 - 1},
    {Dtype::uint8, "uint8", "u8", "U8", 1, 0, 255},
    {Dtype::boolean, "bool", "bool", "BOOL", 1, 0, 1},
    {Dtype::bfloat16, "bfloat16", "bf16", "BF16", 2, 0, 0},
    {Dtype::float16, "float16", "f16", "F16", 2, 0, 0},
});

inline const DtypeInfo& about(Dtype dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  require(index < kDtypes.size(), "there is no element type number ", index);
  return kDtypes[index];
}

// By any one of its names.
inline std::optional<Dtype> find_dtype(const char* DtypeInfo::* field, std::string_view name) {
  for (const DtypeInfo& row : kDtypes) {
    if (row.*field == name) return row.dtype;
  }
  return std::nullopt;
}

inline std::ostream& operator<<(std::ostream& out, Dtype dtype) { return out << about(dtype).name; }

constexpr bool has_16_bits(Dtype dtype) {
  return dtype == Dtype::bfloat16 || dtype == Dtype::float16;
}
constexpr bool is_floating(Dtype dtype) { return dtype == Dtype::float32 || has_16_bits(dtype); }

// The nearest value of a type of 16 bits, by way of float32 as in PyTorch. Other types change
// nothing.
inline double rounded_to(Dtype dtype, double value) {
  const auto single = static_cast<float>(value);
  if (dtype == Dtype::bfloat16) return static_cast<float>(Bfloat16(single));
  return dtype == Dtype::float16 ? static_cast<float>(Float16(single)) : value;
}

// So many floats have room for them.
inline Index floats_for(Index elements, Dtype dtype) {
  return ceil_div(elements * about(dtype).bytes, sizeof(float));
}

// Returns visit(T{}) for the type that holds an element. That of a bool is a byte. It is not for
// the types of 16 bits, which have no arithmetic.
template <class Visit>
auto with_storage(Dtype dtype, Visit visit) {
  if (dtype == Dtype::float32) return visit(float{});
  if (dtype == Dtype::int64) return visit(std::int64_t{});
  require(!has_16_bits(dtype), dtype, " is only for storage");
  return dtype == Dtype::int32 ? visit(std::int32_t{}) : visit(std::uint8_t{});
}

// The same for the floating types.
template <class Visit>
auto with_floating(Dtype dtype, Visit visit) {
  if (dtype == Dtype::bfloat16) return visit(Bfloat16{});
  return dtype == Dtype::float16 ? visit(Float16{}) : visit(float{});
}

// An element of a floating type.
inline float float_at(const void* data, Index offset, Dtype dtype) {
  return with_floating(
      dtype, [&]<class T>(T) { return static_cast<float>(static_cast<const T*>(data)[offset]); });
}

template <class Void>
Void* advanced(Void* data, Index elements, Dtype dtype) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
  return static_cast<Byte*>(data) + elements * about(dtype).bytes;
}

inline std::vector<TypedInput> typed(const std::vector<Input>& views) {
  return {views.begin(), views.end()};
}
inline std::vector<TypedOutput> typed(const std::vector<Output>& views) {
  return {views.begin(), views.end()};
}

}  // namespace tailfuse
