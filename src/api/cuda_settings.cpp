#include "api/cuda_settings.h"

namespace tailfuse {

cuda::Settings cuda_settings(const Options& options, const tooling::CudaTuning& tuning) {
  using cuda::Rounding;
  const std::string& rule = options.rounding;
  require(rule == "even" || rule == "away" || rule == "truncate",
          "option rounding must be 'even', 'away' or 'truncate', not '", rule, "'");
  require(tuning.tile_rank >= 0, "a tile's rank cannot be ", tuning.tile_rank);
  const Rounding rounding = rule == "even"   ? Rounding::even
                            : rule == "away" ? Rounding::away
                                             : Rounding::truncate;
  return {.rounding = options.precision == "tf32" ? rounding : Rounding::none,
          .core = cuda::core_named(tuning.core, "a core"),
          .tile_rank = tuning.tile_rank,
          .freeze = options.freeze,
          .falls_back = tuning.falls_back};
}

}  // namespace tailfuse
