// Runs the threads of one block, one warp at a time.
#pragma once

#include "cuda/kernels/types.h"

namespace tailfuse::emulator {

struct BlockLaunch {
  void (*kernel)(const cuda::Arguments&) = nullptr;
  cuda::Arguments arguments{};
  int blocks = 1;
  int threads = 32;
  int shared_bytes = 0;
  int registers = 0;  // Of each thread, at the start.
  bool has_wgmma = true;
  // The warp that runs is always the lowest that can, or with this the highest, so that either the
  // loader or the consumers get as far ahead as their barriers let them.
  bool reversed = false;
};

// Throws Fault.
void run_block(const BlockLaunch& launch, int block);

}  // namespace tailfuse::emulator
