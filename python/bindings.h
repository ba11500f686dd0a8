#pragma once

#include <nanobind/nanobind.h>

namespace tailfuse {

void bind_cuda(nanobind::module_& m);
void bind_sizes(nanobind::module_& m);
void bind_wire(nanobind::module_& m);

// Takes what a function of Python's C API has returned.
inline nanobind::object checked(PyObject* result) {
  if (result == nullptr) throw nanobind::python_error();
  return nanobind::steal(result);
}

}  // namespace tailfuse
