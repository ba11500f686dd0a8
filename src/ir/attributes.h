#pragma once

#include "ir/size.h"
#include "tailfuse/types.h"

namespace tailfuse::ir {

// As Attributes, where those that may follow a dimension are sizes.
struct TracedAttributes {
  Shape window{};
  Shape stride{};
  Shape padding{};
  Shape output_padding{};
  Shape dilation{};
  Shape axes{};
  Sizes shape{};
  Size groups = 1;
  double eps = Attributes{}.eps;
  bool keepdim = false;
  bool ceil_mode = false;
  bool count_include_pad = true;
  Sizes start{};
  Sizes before{};
  Sizes after{};
  double fill = 0;
  Dtype dtype = Dtype::float32;
  bool causal = false;
  bool align_corners = false;
  bool accumulate = false;
  Sizes diagonal{};
  Sizes shift{};
  std::vector<double> scale{};

  bool operator==(const TracedAttributes&) const = default;
};

// Calls visit(name, pointer to member...) for each attribute, with a pointer into each struct.
template <class... Structs, class Visit>
void for_each_attribute(Visit visit) {
  visit("window", &Structs::window...);
  visit("stride", &Structs::stride...);
  visit("padding", &Structs::padding...);
  visit("output_padding", &Structs::output_padding...);
  visit("dilation", &Structs::dilation...);
  visit("axes", &Structs::axes...);
  visit("start", &Structs::start...);
  visit("before", &Structs::before...);
  visit("after", &Structs::after...);
  visit("fill", &Structs::fill...);
  visit("shape", &Structs::shape...);
  visit("groups", &Structs::groups...);
  visit("eps", &Structs::eps...);
  visit("keepdim", &Structs::keepdim...);
  visit("ceil_mode", &Structs::ceil_mode...);
  visit("count_include_pad", &Structs::count_include_pad...);
  visit("dtype", &Structs::dtype...);
  visit("causal", &Structs::causal...);
  visit("align_corners", &Structs::align_corners...);
  visit("accumulate", &Structs::accumulate...);
  visit("diagonal", &Structs::diagonal...);
  visit("shift", &Structs::shift...);
  visit("scale", &Structs::scale...);
}

}  // namespace tailfuse::ir
