#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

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
