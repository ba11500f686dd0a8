#include "cpu/family.h"

#include <utility>

#include "cpu/dispatch.h"
#include "cpu/runner.h"

namespace tailfuse::cpu {

struct Family::Part {
  Part(BatchSplit given, const Family& family)
      : split(std::move(given)), runner(split.part, family, 1, &split.cuts) {}

  BatchSplit split;
  Runner runner;
};

Family::Family(const Options& options, Tuning chosen)
    : policy{.forced = options.rewrites, .otherwise = Use::if_it_pays, .frozen = options.freeze},
      tuning(std::move(chosen)),
      kernels(tuning.kernels != nullptr ? *tuning.kernels : best_kernels()) {}

std::shared_ptr<const Rewritten> Family::rewritten(const ir::Graph& graph, const Shape& cuts,
                                                   bool allow_guards) const {
  constexpr std::size_t kMostKept = 8;
  const auto fits = [&](const Rewritten& each) {
    return each.allows_guards == allow_guards && each.cuts == cuts &&
           each.graph.dimensions.unmet_by(graph.dimensions.sizes) == nullptr;
  };
  const auto make = [&] {
    Rewritten made{rewrite::run(graph, policy.forced, allow_guards,
                                {.frozen = policy.frozen,
                                 .budgeted = true,
                                 .interprets = true,
                                 .has_winograd = policy.use("winograd") != Use::never}),
                   {},
                   allow_guards,
                   cuts};
    if (policy.frozen) made.prelude = Prelude(rewrite::split_off_constants(made.graph));
    return std::make_shared<const Rewritten>(std::move(made));
  };
  return caches_.use()->rewritten.get(fits, make, kMostKept);
}

std::shared_ptr<const Runner> Family::runner_for(BatchSplit split) const {
  constexpr std::size_t kMostKept = 6;
  const Shape cuts = split.cuts;
  const Shape sizes = split.part.dimensions.sizes;
  const auto part = caches_.use()->parts.get(
      [&](const Part& each) {
        return each.split.cuts == cuts && each.split.part.dimensions.sizes == sizes;
      },
      [&] { return std::make_shared<const Part>(std::move(split), *this); }, kMostKept);
  return {part, &part->runner};
}

}  // namespace tailfuse::cpu
