#include "cpu/dispatch.h"

#include <chrono>
#include <cstdlib>

#include "base/cpu_info.h"
#include "base/parallel.h"

namespace tailfuse::cpu {

// clang-format off
namespace baseline { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
// clang-format on

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported = {&baseline::kKernels};
#if defined(__x86_64__)
  if (cpu_info().avx2) supported.push_back(&avx2::kKernels);
  if (cpu_info().avx512) supported.push_back(&avx512::kKernels);
#elif defined(__aarch64__)
  if (cpu_info().neon) supported.push_back(&neon::kKernels);
#endif
  return supported;
}

const Kernels& best_kernels(std::string_view cap) {
  const std::vector<std::string_view> by_width = {"baseline", "neon", "avx2", "avx512"};
  const auto limit = std::ranges::find(by_width, cap);
  if (!cap.empty() && limit == by_width.end())
    fail("TAILFUSE_ISA is '", cap, "' but must be one of ", join(by_width));
  const Kernels* best = &baseline::kKernels;
  for (const Kernels* kernels : supported_kernels()) {
    if (std::ranges::find(by_width, kernels->name) <= limit) best = kernels;
  }
  return *best;
}

const Kernels& best_kernels() {
  const char* cap = std::getenv("TAILFUSE_ISA");
  return best_kernels(cap != nullptr ? cap : "");
}

Machine machine_for(const Kernels& kernels, int threads) {
  return {.l1_bytes = cpu_info().l1_bytes,
          .l2_bytes = cpu_info().l2_bytes,
          .vector_width = kernels.vector_width,
          .panel_slabs = kernels.panel_slabs,
          .accumulators = kernels.accumulators,
          .cores = usable_cores(),
          .threads = threads};
}

double measure_peak(const Kernels& kernels, int threads) {
  using Clock = std::chrono::steady_clock;
  constexpr int kBursts = 12;
  constexpr Index kPiecesPerThread = 100;
  constexpr Index kRoundsPerPiece = 100'000;
  const Index pieces = kPiecesPerThread * threads;
  const double flops = kernels.saturate(kRoundsPerPiece) * static_cast<double>(pieces);
  double best = 0;
  for (int burst = 0; burst < kBursts; ++burst) {
    const auto start = Clock::now();
    parallel_for(pieces, threads, [&](Index, int) { kernels.saturate(kRoundsPerPiece); });
    best = std::max(best, flops / std::chrono::duration<double>(Clock::now() - start).count());
  }
  return best;
}

}  // namespace tailfuse::cpu
