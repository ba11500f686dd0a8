#include "cuda/driver/driver.h"

#include "base/text.h"
#include "cuda/driver/library.h"

namespace tailfuse::cuda {
namespace {

std::string describe(const Driver& calls, int status) {
  const char* name = nullptr;
  return calls.error_name.unchecked(status, &name) == 0 ? name : concat("error ", status);
}

Driver load() {
  const Library library("the CUDA driver", "TAILFUSE_CUDA_DRIVER", {"libcuda.so.1"},
                        "CUDA tensors need an NVIDIA GPU and its driver");
  Driver calls;
#define TAILFUSE_BIND(name, ...) library.bind(calls.name.unchecked, calls.name.symbol);
  TAILFUSE_DRIVER_CALLS(TAILFUSE_BIND)
#undef TAILFUSE_BIND
  if (const int status = calls.init.unchecked(0); status != 0)
    fail("the CUDA driver does not start: ", describe(calls, status));
  return calls;
}

}  // namespace

void fail_in_driver(const char* symbol, int status) {
  const std::string message = concat("CUDA: ", symbol, " failed with ", describe(driver(), status));
  if (status == kErrorOutOfMemory) throw OutOfMemory(message);
  throw Error(message);
}

const Driver& driver() {
  static const Driver calls = load();
  return calls;
}

}  // namespace tailfuse::cuda
