#include "cpu/dispatch.h"

#include <chrono>
#include <cmath>
#include <cstdlib>

#include "base/cpu_info.h"
#include "base/parallel.h"
#include "base/pool.h"
#include "ir/graph.h"

namespace tailfuse::cpu {

// clang-format off
namespace baseline { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace bfloat16 { void find_units(const Kernels&, Machine&); }
// clang-format on

namespace {

// Of some runs of a parallel loop.
double least_seconds(int bursts, Index count, int threads,
                     const std::function<void(Index, int)>& body) {
  using Clock = std::chrono::steady_clock;
  double least = INFINITY;
  for (int burst = 0; burst < bursts; ++burst) {
    const auto start = Clock::now();
    parallel_for(count, threads, body);
    least = std::min(least, std::chrono::duration<double>(Clock::now() - start).count());
  }
  return least;
}

}  // namespace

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
  Machine machine{.l1_bytes = cpu_info().l1_bytes,
                  .l2_bytes = cpu_info().l2_bytes,
                  .vector_width = kernels.vector_width,
                  .panel_slabs = kernels.panel_slabs,
                  .accumulators = kernels.accumulators,
                  .adds_apart = cpu_info().adds_apart && kernels.vector_width >= 8,
                  .has_wide_units = cpu_info().has_wide_units,
                  .cores = usable_cores(),
                  .threads = threads};
  bfloat16::find_units(kernels, machine);
  return machine;
}

double measure_peak(const Kernels& kernels, int threads) {
  constexpr int kBursts = 12;
  constexpr Index kPiecesPerThread = 100;
  constexpr Index kRoundsPerPiece = 100'000;
  const Index pieces = kPiecesPerThread * threads;
  const double flops = kernels.saturate(kRoundsPerPiece) * static_cast<double>(pieces);
  return flops / least_seconds(kBursts, pieces, threads,
                               [&](Index, int) { kernels.saturate(kRoundsPerPiece); });
}

double measure_bandwidth(const Kernels& kernels, int threads) {
  constexpr int kBursts = 4;
  constexpr Index kPieces = 256;
  constexpr Index kFloatsPerPiece = 1 << 18;
  const Buffer memory = allocate(kPieces * kFloatsPerPiece);
  const auto piece = [&](Index i) { return memory.get() + i * kFloatsPerPiece; };
  parallel_for(kPieces, threads, [&](Index i, int) { std::fill_n(piece(i), kFloatsPerPiece, 1); });
  const double seconds = least_seconds(kBursts, kPieces, threads, [&](Index i, int) {
    kernels.map[static_cast<int>(Op::neg)](
        {.out = piece(i), .in = {piece(i)}, .inner = {kFloatsPerPiece / kCell, {kCell, kCell}}});
  });
  return 2 * real(kPieces * kFloatsPerPiece) * sizeof(float) / seconds;
}

}  // namespace tailfuse::cpu
