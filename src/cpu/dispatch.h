// Which kernels this CPU runs.
#pragma once

#include <string_view>
#include <vector>

#include "cpu/cost/memory.h"

namespace tailfuse::cpu {

// From the baseline up.
std::vector<const Kernels*> supported_kernels();

// The best that are not above `cap`; an empty cap is none.
const Kernels& best_kernels(std::string_view cap);
// The same, with the cap in TAILFUSE_ISA.
const Kernels& best_kernels();

// An algorithm's own table, for the same instruction set.
template <class Table>
const Table& own_kernels(const Kernels& kernels) {
#if defined(__x86_64__)
  if (kernels.isa == Isa::avx512) return table_for<Table>(On<Isa::avx512>{});
  if (kernels.isa == Isa::avx2) return table_for<Table>(On<Isa::avx2>{});
#elif defined(__aarch64__)
  if (kernels.isa == Isa::neon) return table_for<Table>(On<Isa::neon>{});
#endif
  return kernels.isa == Isa::portable16 ? table_for<Table>(On<Isa::portable16>{})
                                        : table_for<Table>(On<Isa::baseline>{});
}

Machine machine_for(const Kernels& kernels, int threads);

// The best rate, in FLOP/s, that `threads` threads of multiply-adds reach over short bursts.
double measure_peak(const Kernels& kernels, int threads);
// Likewise, the bytes a second that they read and write while they update main memory in place.
double measure_bandwidth(const Kernels& kernels, int threads);

}  // namespace tailfuse::cpu
