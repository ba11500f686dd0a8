#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "tailfuse/floats.h"

namespace tailfuse {

using Shape = std::vector<std::int64_t>;

// A float32 tensor in the caller's memory. Strides count elements; none means row-major.
template <class T>
struct TensorView {
  T* data = nullptr;
  Shape shape{};
  Shape strides{};
};
using Input = TensorView<const float>;
using Output = TensorView<float>;

// A tensor's element type. A bool takes one byte.
enum class Dtype : std::uint8_t { float32, int64, int32, uint8, boolean, bfloat16, float16 };

constexpr Dtype dtype_of(const float*) { return Dtype::float32; }
constexpr Dtype dtype_of(const Bfloat16*) { return Dtype::bfloat16; }
constexpr Dtype dtype_of(const Float16*) { return Dtype::float16; }
constexpr Dtype dtype_of(const std::int64_t*) { return Dtype::int64; }
constexpr Dtype dtype_of(const std::int32_t*) { return Dtype::int32; }
constexpr Dtype dtype_of(const std::uint8_t*) { return Dtype::uint8; }
constexpr Dtype dtype_of(const bool*) { return Dtype::boolean; }

// As TensorView, for a tensor of any type. A pointer gives the type, unless it points to void.
template <class Void>
struct TypedView {
  TypedView() = default;
  TypedView(Void* first, Dtype type, Shape extents, Shape steps = {})
      : data(first), dtype(type), shape(std::move(extents)), strides(std::move(steps)) {}
  template <class T>
  TypedView(T* first, Shape extents, Shape steps = {})
      : TypedView(first, dtype_of(first), std::move(extents), std::move(steps)) {}
  template <class T>
  TypedView(const TensorView<T>& view) : TypedView(view.data, view.shape, view.strides) {}

  Void* data = nullptr;
  Dtype dtype = Dtype::float32;
  Shape shape{};
  Shape strides{};
};
using TypedInput = TypedView<const void>;
using TypedOutput = TypedView<void>;

// The named arguments of an op; docs/graph-format.md lists which op takes which.
// A list with one entry stands for that entry on every spatial axis.
struct Attributes {
  Shape window{};
  Shape stride{};
  Shape padding{};
  Shape output_padding{};
  Shape dilation{};
  Shape axes{};
  Shape shape{};
  std::int64_t groups = 1;
  double eps = 1e-5;
  bool keepdim = false;
  bool ceil_mode = false;
  bool count_include_pad = true;
  Shape start{};
  Shape before{};
  Shape after{};
  double fill = 0;
  Dtype dtype = Dtype::float32;
  bool causal = false;
  bool align_corners = false;
  bool accumulate = false;
  Shape diagonal{};
  Shape shift{};
  std::vector<double> scale{};

  bool operator==(const Attributes&) const = default;
};

// See docs/options.md.
struct Options {
  std::string precision = "fp32";
  std::map<std::string, bool> rewrites{};
  bool freeze = false;
  std::string rounding = "even";
};

}  // namespace tailfuse
