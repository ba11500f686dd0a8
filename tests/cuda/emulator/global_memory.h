// The emulated GPU's allocations. They lie in host memory, and kernels may touch nothing else.
#pragma once

#include <cstddef>

namespace tailfuse::emulator {

// Full of NaN, unless it is so large that it is better left unmapped until it is used.
void* allocate_global(std::size_t bytes, int device);
bool free_global(void* address);

// Lets memory of the host pass for the GPU's, until it is freed.
void adopt_global(void* address, std::size_t bytes, int device);

// The device that holds all of these bytes, or -1.
int owner_of(const void* address, std::size_t bytes);
std::size_t live_allocations();

}  // namespace tailfuse::emulator
