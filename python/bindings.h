#pragma once

#include <nanobind/nanobind.h>

namespace tailfuse {

void bind_cuda(nanobind::module_& m);

}  // namespace tailfuse
