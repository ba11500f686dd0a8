#include "base/cpu_info.h"

#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <array>

#include "base/fork.h"

namespace tailfuse {
namespace {

#if defined(__x86_64__)
// For what the oldest compilers have no name for. The registers are numbered from eax.
bool has_feature(unsigned leaf, unsigned subleaf, int in_register, int bit) {
  std::array<unsigned, 4> all{};
  __get_cpuid_count(leaf, subleaf, &all[0], &all[1], &all[2], &all[3]);
  return (all.at(in_register) >> bit & 1) != 0;
}
#endif

CpuInfo detect() {
  CpuInfo info;
#if defined(__x86_64__)
  info.avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_feature(1, 0, 2, 29);
  info.avx512 = info.avx2 && __builtin_cpu_supports("avx512f") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  info.bf16_dots = info.avx512 && __builtin_cpu_supports("avx512bf16");
  info.amx = info.bf16_dots && has_feature(7, 0, 3, 22) && has_feature(7, 0, 3, 24);
  // Every Zen has them, but before the third, a multiply-add borrows a port from one.
  info.adds_apart = info.avx2 && __builtin_cpu_is("amd") && __builtin_cpu_supports("vpclmulqdq");
  // Among AMD's cores, this came with Zen 5.
  info.has_wide_units = info.adds_apart && __builtin_cpu_supports("avx512vp2intersect");
#elif defined(__aarch64__)
  info.neon = true;
#endif
#ifdef _SC_LEVEL1_DCACHE_SIZE
  // Arm kernels and some hypervisors report zero.
  if (const Index bytes = sysconf(_SC_LEVEL1_DCACHE_SIZE); bytes > 0) info.l1_bytes = bytes;
  if (const Index bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) info.l2_bytes = bytes;
#endif
  return info;
}

[[maybe_unused]] const bool kCpuInfoSurvivesForks = finish_before_fork([] { cpu_info(); });

}  // namespace

const CpuInfo& cpu_info() {
  static const CpuInfo info = detect();
  return info;
}

}  // namespace tailfuse
