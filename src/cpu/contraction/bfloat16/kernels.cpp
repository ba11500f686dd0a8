// Compiled once for each instruction set. Only that of AVX-512 has these instructions, which are
// written as assembly so that the compiler uses them nowhere else.
#include "cpu/contraction/bfloat16/kernels.h"

#include "cpu/kernels/vec.h"

#if defined(__AVX512F__)

#include <sys/syscall.h>
#include <unistd.h>

#include "cpu/contraction/bfloat16/multiply_tiles.h"

namespace tailfuse::cpu::TAILFUSE_ISA {
namespace {

struct Native {
  TAILFUSE_INLINE static void dot(Vec& sum, Vec x, Vec w) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(x.raw), "v"(w.raw));
  }
  TAILFUSE_INLINE static Vec rounded(Vec low, Vec high) {
    asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(low.raw) : "v"(high.raw));
    return low;
  }

  // Linux saves the tiles only for a process that has asked. Asking again does no harm.
  static bool is_granted() {
    constexpr int kRequestPermission = 0x1023;
    constexpr int kTileData = 18;
    return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }
  TAILFUSE_INLINE static void configure(const TileShapes& shapes) {
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  TAILFUSE_INLINE static void release() { asm volatile("tilerelease"); }
  template <int kTile>
  TAILFUSE_INLINE static void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }
  template <int kTile>
  TAILFUSE_INLINE static void load(const void* from, Index pitch) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(pitch), "i"(kTile) : "memory");
  }
  template <int kTile>
  TAILFUSE_INLINE static void store(void* to, Index pitch) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(pitch), "i"(kTile) : "memory");
  }
  template <int kSums, int kRows, int kCells>
  TAILFUSE_INLINE static void multiply() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kRows), "i"(kCells));
  }
};

}  // namespace
}  // namespace tailfuse::cpu::TAILFUSE_ISA

TAILFUSE_TABLE(bfloat16::OwnKernels, &kDotUnit<Native>, &kTileUnit<Native>)

#else

TAILFUSE_TABLE(bfloat16::OwnKernels, nullptr, nullptr)

#endif
