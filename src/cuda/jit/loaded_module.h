// A module's kernels, ready to launch in one context.
#pragma once

#include <atomic>

#include "cuda/codegen/module.h"
#include "cuda/driver/device.h"
#include "cuda/jit/disk_cache.h"

namespace tailfuse::cuda {

class LoadedModule {
 public:
  LoadedModule(const Module& module, const Binary& binary);

  // For each module, the one copy that this context has. They are never unloaded, because a
  // captured CUDA graph may outlive the program.
  static std::vector<LoadedModule*> get(const Context& context,
                                        const std::vector<const Module*>& modules);

  // `number` is the launch's place in the module.
  void launch(int number, const Launch& launch, Arguments arguments, Handle stream) const;

  // Its results have matched the reference, on this GPU or in a recorded run on its like.
  std::atomic<bool> trusted = false;

  // Whether each launch is named on stderr, and then waited for.
  static inline std::atomic<bool> traces = false;

 private:
  std::vector<Handle> functions_;
};

}  // namespace tailfuse::cuda
