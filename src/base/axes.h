// A number for each axis, as in a Shape, but never on the heap. Planning copies thousands.
#pragma once

#include <array>

#include "base/sizes.h"

namespace tailfuse {

class Axes {
 public:
  Axes() = default;
  Axes(const Shape& shape) : size_(shape.size()) { std::ranges::copy(shape, values_.begin()); }
  Axes(std::initializer_list<Index> values) : size_(values.size()) {
    std::ranges::copy(values, begin());
  }
  Axes(std::size_t size, Index value) : size_(size) { std::fill_n(begin(), size, value); }
  explicit operator Shape() const { return {begin(), end()}; }

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  Index* begin() { return values_.data(); }
  Index* end() { return begin() + size_; }
  const Index* begin() const { return values_.data(); }
  const Index* end() const { return begin() + size_; }
  Index& operator[](std::size_t axis) { return values_[axis]; }
  Index operator[](std::size_t axis) const { return values_[axis]; }
  Index& back() { return values_[size_ - 1]; }
  Index back() const { return values_[size_ - 1]; }

  bool operator==(const Axes& other) const { return std::ranges::equal(*this, other); }
  bool operator==(const Shape& other) const { return std::ranges::equal(*this, other); }

  friend Index element_count(const Axes& axes) {
    Index count = 1;
    for (const Index extent : axes) count *= extent;
    return count;
  }
  friend std::ostream& operator<<(std::ostream& out, const Axes& axes) {
    write_part(out, Shape(axes));
    return out;
  }

 private:
  std::array<Index, kMaxRank> values_{};
  std::size_t size_ = 0;
};

}  // namespace tailfuse
