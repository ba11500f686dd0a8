#pragma once

#include <nanobind/nanobind.h>

namespace tailfuse {

void bind_cuda(nanobind::module_& m);
void bind_sizes(nanobind::module_& m);

}  // namespace tailfuse
