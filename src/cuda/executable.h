// A blueprint, loaded into a context.
#pragma once

#include <mutex>

#include "cuda/blueprint.h"
#include "cuda/jit/loaded_module.h"
#include "tailfuse/program.h"

namespace tailfuse::cuda {

// Frozen weights, packed on first use.
struct WeightStore {
  using Key = std::pair<const void*, std::string>;  // The weights, and Module::packing.

  std::mutex mutex;
  std::map<Key, std::shared_ptr<void>> packed;
};

struct Call {
  const Context& context;
  const CudaOptions& options;
  std::vector<void*> tensors;  // The graph's sources, then its outputs.
  WeightStore* frozen = nullptr;
};

class Executable {
 public:
  Executable(const Context& context, Blueprint blueprint, const Policy& policy);

  // Only enqueues work, unless a kernel or a frozen weight is used for the first time, or a kernel
  // may reject its data.
  void run(const Call& call) const;

  bool uses_tensor_cores() const;

 private:
  class Run;

  Blueprint blueprint_;
  Policy policy_;
  std::vector<LoadedModule*> loaded_;  // In the order of Blueprint::modules().
};

void warn(const CudaOptions& options, const std::string& message);

}  // namespace tailfuse::cuda
