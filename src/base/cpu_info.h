#pragma once

#include "base/sizes.h"

namespace tailfuse {

struct CpuInfo {
  bool avx2 = false;  // With FMA and F16C.
  bool avx512 = false;
  bool neon = false;
  bool bf16_dots = false;   // AVX512-BF16.
  bool amx = false;         // With bfloat16. The kernel may still refuse it.
  bool adds_apart = false;  // It has two units for vector additions beside two for multiply-adds.
  bool has_wide_units = false;  // Each of those takes 512 bits in one cycle.
  Index l1_bytes = Index{32} << 10;
  Index l2_bytes = Index{512} << 10;
};

const CpuInfo& cpu_info();

}  // namespace tailfuse
