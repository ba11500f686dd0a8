#include "cuda/driver/library.h"

#include <dlfcn.h>

#include <cstdlib>

#include "base/text.h"

namespace tailfuse::cuda {

Library::Library(const char* what, const char* variable, std::vector<std::string> candidates,
                 const char* advice) {
  const std::string chosen = environment(variable);
  if (!chosen.empty()) candidates = {chosen};
  std::string cause;
  for (const std::string& candidate : candidates) {
    name_ = candidate;
    handle_ = dlopen(candidate.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
    if (cause.empty()) cause = dlerror();
  }
  fail(what, " cannot be loaded (", cause, "). ",
       chosen.empty() ? advice : concat(variable, " names that file"));
}

void* Library::find(const char* symbol) const {
  void* const address = dlsym(handle_, symbol);
  require(address != nullptr, name_, " has no ", symbol, ": tailfuse needs CUDA 12 or later");
  return address;
}

std::string environment(const char* variable) {
  const char* const value = std::getenv(variable);
  return value != nullptr ? value : "";
}

}  // namespace tailfuse::cuda
