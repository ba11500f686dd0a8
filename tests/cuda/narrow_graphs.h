// Between them, these take each way by which a type of 16 bits is loaded or stored. The emulator
// runs them, and NVRTC compiles them.
#pragma once

#include <array>
#include <regex>

#include "ir/dtype.h"

namespace tailfuse::testing {

// The text with `dtype` in the place of each T.
inline std::string in_type(const std::string& text, Dtype dtype) {
  return std::regex_replace(text, std::regex(R"(\bT\b)"), about(dtype).in_text);
}

// The text of a graph of float32, with that type for all its sources.
inline std::string with_floats(const std::string& text, Dtype dtype) {
  return std::regex_replace(std::regex_replace(text, std::regex("^tfg [0-9]+"), "tfg 4"),
                            std::regex("f32"), about(dtype).in_text);
}

// Pairs of columns come together. Nine taps leave one packet of each sum without a partner.
inline constexpr const char* kNarrowConvolution = R"(
  x = input T[2, 8, 6, 34]
  w = param T[24, 8, 3, 3]
  b = param T[24]
  z = input T[2, 24, 4, 32]
  y = conv(x, w, b)
  sum = add(y, z)
  out = tanh(sum)
  return out)";

// Columns come one by one, and channels that are eight apart lie differently in their sectors.
inline constexpr const char* kNarrowRaggedRows = R"(
  x = input T[2, 5, 3, 151]
  w = param T[5, 19, 1, 3]
  y = conv_transpose(x, w, stride=[1, 2])
  return y)";

inline constexpr const char* kNarrowShortRows = R"(
  x = input T[9, 16, 7, 7]
  w = param T[20, 16, 3, 3]
  y = conv(x, w, padding=1)
  return y)";

inline constexpr const char* kNarrowLinear = R"(
  x = input T[70, 136]
  w = param T[96, 136]
  b = param T[96]
  gamma = param T[96]
  y = linear(x, w, b)
  out = group_norm(y, gamma, b, groups=3)
  return out)";

inline constexpr const char* kNarrowOddProduct = R"(
  x = input T[3, 43]
  w = param T[43, 21]
  y = matmul(x, w)
  return y)";

inline constexpr const char* kAutocastConvolution = R"(
  x = input f32[2, 16, 4, 20]
  w = param f32[8, 16, 3, 3]
  b = param f32[8]
  narrow_x = cast(x, dtype=T)
  narrow_w = cast(w, dtype=T)
  narrow_b = cast(b, dtype=T)
  y = conv(narrow_x, narrow_w, narrow_b)
  out = cast(y, dtype=f32)
  return out)";

inline constexpr const char* kAutocastLinear = R"(
  x = input T[2, 5, 48]
  w = param f32[24, 48]
  b = param f32[24]
  narrow_w = cast(w, dtype=T)
  narrow_b = cast(b, dtype=T)
  turned = permute(narrow_w, axes=[1, 0])
  y = matmul(x, turned)
  moved = add(y, narrow_b)
  out = cast(moved, dtype=f32)
  return out)";

// The operands have 16 bits, but the contractions are those of float32.
inline constexpr const char* kWidenedOperands = R"(
  x = input T[2, 16, 3, 20]
  w = param T[8, 16, 1, 3]
  m = param T[12, 20]
  wide_x = cast(x, dtype=f32)
  wide_w = cast(w, dtype=f32)
  wide_m = cast(m, dtype=f32)
  y = conv(wide_x, wide_w)
  z = linear(wide_x, wide_m)
  return y, z)";

inline constexpr const char* kNarrowOthers = R"(
  x = input T[2, 6, 9, 12]
  d = param T[6, 1, 3, 3]
  g = param T[4, 3, 2, 2]
  gamma = param T[12]
  ids = input i32[5] ~ uniform(0, 7)
  table = param T[7, 12]
  deep = conv(x, d, groups=6)
  grouped = conv(x, g, groups=2)
  normed = layer_norm(x, gamma, gamma)
  pooled = avg_pool(x, window=[3, 3], stride=2)
  rows = embedding(table, ids)
  joined = concat(rows, table, axes=0)
  first = argmax(table, axes=1)
  return deep, grouped, normed, pooled, joined, first)";

inline constexpr std::array kNarrowGraphs = {
    kNarrowConvolution,   kNarrowRaggedRows, kNarrowShortRows, kNarrowLinear, kNarrowOddProduct,
    kAutocastConvolution, kAutocastLinear,   kWidenedOperands, kNarrowOthers};

}  // namespace tailfuse::testing
