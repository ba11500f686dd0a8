#pragma once

#include "base/sizes.h"

namespace tailfuse {

struct CpuInfo {
  bool avx2 = false;  // With FMA.
  bool avx512 = false;
  bool neon = false;
  int cores = 1;  // Of the machine, whatever this process may use.
  Index l1_bytes = Index{32} << 10;
  Index l2_bytes = Index{512} << 10;
};

const CpuInfo& cpu_info();

}  // namespace tailfuse
