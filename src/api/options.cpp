#include "api/arguments.h"

#include "cpu/runner.h"

namespace tailfuse {

void check_options(const Options& options) {
  require(options.precision == "fp32" || options.precision == "tf32" || options.precision == "bf16",
          "option precision must be 'fp32', 'tf32' or 'bf16', not '", options.precision, "'");
  std::vector<std::string_view> known = rewrite::names();
  std::ranges::copy(cpu::option_names(), std::back_inserter(known));
  for (const auto& [name, on] : options.rewrites) {
    if (std::ranges::count(known, name) == 0)
      fail("option rewrites: unknown rewrite '", name, "'; the rewrites are ", join(known));
  }
}

cuda::Policy cuda_policy(const Options& options, const tooling::CudaTuning& tuning) {
  using cuda::Rounding;
  const std::string& rule = options.rounding;
  require(rule == "even" || rule == "away" || rule == "truncate",
          "option rounding must be 'even', 'away' or 'truncate', not '", rule, "'");
  require(tuning.tile_rank >= 0, "a tile's rank cannot be ", tuning.tile_rank);
  const Rounding rounding = rule == "even"   ? Rounding::even
                            : rule == "away" ? Rounding::away
                                             : Rounding::truncate;
  return {.rounding = options.precision == "tf32" ? rounding : Rounding::none,
          .least_precision = options.precision == "bf16" ? Dtype::bfloat16 : Dtype::float32,
          .core = cuda::core_named(tuning.core, "a core"),
          .tile_rank = tuning.tile_rank,
          .freeze = options.freeze,
          .falls_back = tuning.falls_back};
}

}  // namespace tailfuse
