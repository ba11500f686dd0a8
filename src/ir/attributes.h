#pragma once

#include "tailfuse/types.h"

namespace tailfuse::ir {

// Calls visit(name, pointer to member) for each attribute.
template <class Visit>
void for_each_attribute(Visit visit) {
  visit("window", &Attributes::window);
  visit("stride", &Attributes::stride);
  visit("padding", &Attributes::padding);
  visit("output_padding", &Attributes::output_padding);
  visit("dilation", &Attributes::dilation);
  visit("axes", &Attributes::axes);
  visit("start", &Attributes::start);
  visit("before", &Attributes::before);
  visit("after", &Attributes::after);
  visit("fill", &Attributes::fill);
  visit("shape", &Attributes::shape);
  visit("groups", &Attributes::groups);
  visit("eps", &Attributes::eps);
  visit("keepdim", &Attributes::keepdim);
  visit("ceil_mode", &Attributes::ceil_mode);
  visit("count_include_pad", &Attributes::count_include_pad);
}

}  // namespace tailfuse::ir
