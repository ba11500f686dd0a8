// Memory for outputs and workspaces. A first write to a fresh page costs about twenty times a write
// to a warm one, so large buffers get huge pages and wait in a bounded pool between uses.
#pragma once

#include <cstddef>
#include <memory>

#include "base/sizes.h"

namespace tailfuse {

struct ReturnToPool {
  std::size_t bytes = 0;
  std::size_t needed = 0;  // Of those.
  void operator()(float* data) const noexcept;
};

// Aligned to a cache line, and not initialised.
using Buffer = std::unique_ptr<float, ReturnToPool>;

// Throws OutOfMemory. It prefers `place`, where an earlier buffer started, if the pool has room
// there.
Buffer allocate(Index floats, const float* place = nullptr);

// For the length of a call. Unless it is tiny, it comes from the pool, as buffers of ever other
// sizes would leave holes all over the heap.
Buffer borrow(Index floats);

// For a buffer that is kept: the system gets back the unused end of its last huge page.
void release_slack(const Buffer& buffer);

struct PoolUsage {
  std::size_t idle = 0;
  std::size_t in_use = 0;
  std::size_t peak_in_use = 0;  // Since the previous call of pool_usage().
};
PoolUsage pool_usage();

void release_idle_buffers();

}  // namespace tailfuse
