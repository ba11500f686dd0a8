#pragma once

#include "base/sizes.h"

namespace tailfuse {

struct CpuInfo {
  bool avx2 = false;  // With FMA.
  bool avx512 = false;
  bool neon = false;
  bool adds_apart = false;  // It has two units for vector additions beside two for multiply-adds.
  bool has_wide_units = false;  // Each of those takes 512 bits in one cycle.
  Index l1_bytes = Index{32} << 10;
  Index l2_bytes = Index{512} << 10;
};

const CpuInfo& cpu_info();

}  // namespace tailfuse
