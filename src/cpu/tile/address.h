// A place in a tensor of any floating type.
#pragma once

#include "ir/dtype.h"

namespace tailfuse::cpu {

struct Address {
  Address() = default;
  Address(void* first, Dtype type) : at(first), dtype(type) {}
  Address(const float* floats) : at(const_cast<float*>(floats)) {}

  Address operator+(Index elements) const {
    return {static_cast<char*>(at) + elements * bytes(), dtype};
  }
  Address& operator+=(Index elements) { return *this = *this + elements; }
  float operator[](Index i) const { return holds_floats() ? floats()[i] : float_at(at, i, dtype); }
  bool operator==(const Address&) const = default;

  Index bytes() const { return holds_floats() ? 4 : 2; }  // Of an element.
  // Only then can a tile lie there, and a micro-kernel of floats read it in place.
  bool holds_floats() const { return dtype == Dtype::float32; }
  // For any other type, this is good only for prefetching.
  float* floats() const { return static_cast<float*>(at); }
  Index in_floats(Index elements) const { return holds_floats() ? elements : elements / 2; }

  // Returns visit(pointer), with a pointer to the type of its elements.
  template <class Visit>
  auto with_type(Visit visit) const {
    return with_floating(dtype, [&]<class T>(T) { return visit(static_cast<T*>(at)); });
  }

  void* at = nullptr;
  Dtype dtype = Dtype::float32;
};

}  // namespace tailfuse::cpu
