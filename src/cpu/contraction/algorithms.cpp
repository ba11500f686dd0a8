// The one list of the contraction algorithms, with the options that force them.
#include <cmath>

#include "cpu/contraction/weights.h"

namespace tailfuse::cpu {

// clang-format off
namespace direct { Methods offer(const Schedule&, const Stage&); }
namespace winograd { Methods offer(const Schedule&, const Stage&); }
namespace paired { Methods offer(const Schedule&, const Stage&); }
namespace streamed { Methods offer(const Schedule&, const Stage&); }
namespace streamed { Methods offer_strassen(const Schedule&, const Stage&); }
namespace bfloat16 { Methods offer_dots(const Schedule&, const Stage&); }
namespace bfloat16 { Methods offer_tiles(const Schedule&, const Stage&); }
// clang-format on

std::span<const Algorithm> algorithms() {
  static constexpr Algorithm kAll[] = {
      {nullptr, false, direct::offer},
      {"amx", false, bfloat16::offer_tiles, true},
      {"bf16_dots", false, bfloat16::offer_dots, true},
      {"winograd", true, winograd::offer},
      {"strassen", true, streamed::offer_strassen},
      {"paired_products", false, paired::offer},
      {"stream_weights", false, streamed::offer},
  };
  return kAll;
}

PackedWeights Method::pack(const Stage&, const WeightPacker& packer, int threads) const {
  return packer.pack_all(threads);
}

double tiles_per_packing(const Stage& stage, const Machine& machine) {
  const double own = std::ceil(real(element_count(stage.tile_counts)) / machine.threads);
  return own / std::ceil(own / real(stage.tile_counts[stage.lane_axis]));
}

double sum_error(Index terms) {
  constexpr double kErrorPerRootOfTerms = 1.9e-8;
  return kErrorPerRootOfTerms * std::sqrt(real(terms + 8));
}

}  // namespace tailfuse::cpu
