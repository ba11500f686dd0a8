// Compiling a module with NVRTC, which is loaded at run time.
#pragma once

#include <vector>

#include "cuda/jit/disk_cache.h"
#include "cuda/policy.h"

namespace tailfuse::cuda {

// Folders to search for NVRTC before the system's, such as those of NVIDIA's pip packages.
void add_compiler_folders(const std::vector<std::string>& folders);

// "NVRTC 13.0". Throws if there is none.
std::string compiler_name();

// Through the user's cache.
Binary compile_module(const std::string& source, const Target& target);

// What the compiler's log says of one kernel.
struct KernelUse {
  int registers = 0;
  int stack_bytes = 0;  // Spills, and arrays that could not stay in registers.
  bool serialised = false;
};

// None if the log does not name the kernel.
std::optional<KernelUse> kernel_use(const std::string& log, const std::string& entry);

}  // namespace tailfuse::cuda
