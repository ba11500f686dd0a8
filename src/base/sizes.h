// Integer arithmetic on shapes and strides.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>

#include "base/text.h"

namespace tailfuse {

using Index = std::int64_t;

inline constexpr int kMaxRank = 8;
inline constexpr Index kMaxElements = Index{1} << 48;

template <class Container>
constexpr int length(const Container& items) {
  return static_cast<int>(items.size());
}

// These round as named for a numerator of either sign; `b` is positive.
constexpr Index floor_div(Index a, Index b) { return a / b - (a % b < 0 ? 1 : 0); }
constexpr Index ceil_div(Index a, Index b) { return a / b + (a % b > 0 ? 1 : 0); }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

inline Index checked_product(Index a, Index b) {
  Index product = 0;
  require(!__builtin_mul_overflow(a, b, &product) && product <= kMaxElements, a, " x ", b,
          " exceeds the size limit of 2^48");
  return product;
}

inline Index element_count(const Shape& shape) {
  Index count = 1;
  for (const Index extent : shape) count *= extent;
  return count;
}

template <class Items>
bool contains(const Items& items, Index item) {
  return std::find(items.begin(), items.end(), item) != items.end();
}

// Dense strides, row-major but for `innermost` (if given), which gets stride 1.
Shape dense_strides(const Shape& shape, int innermost = -1);

// The strides that show the same memory under another shape, if there are any.
std::optional<Shape> reshaped_strides(const Shape& from, const Shape& strides, const Shape& to);

// Steps `index` through `shape` in row-major order. Returns false after the last element.
bool advance_within(std::span<Index> index, std::span<const Index> shape);
inline bool advance(Shape& index, const Shape& shape) { return advance_within(index, shape); }

}  // namespace tailfuse
