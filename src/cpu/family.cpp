#include "cpu/family.h"

#include <utility>

#include "cpu/dispatch.h"
#include "cpu/runner.h"

namespace tailfuse::cpu {

namespace {

std::vector<bool> only_weights(const ir::Graph& graph) {
  std::vector<bool> has_other_use(graph.size());
  for (const Id id : graph.outputs()) has_other_use[graph.view_root(id)] = true;
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const int weights = node.kind() == Kind::contraction ? 1 : node.op == Op::embedding ? 0 : -1;
    for (int i = 0; i < length(node.operands) && node.kind() != Kind::view; ++i) {
      if (i != weights) has_other_use[graph.view_root(node.operands[i])] = true;
    }
  }
  std::vector<bool> result;
  for (const Id id : graph.sources()) result.push_back(!has_other_use[id] && graph[id].is_float());
  return result;
}

}  // namespace

Family::Family(ir::Graph graph, const Options& options, Tuning chosen)
    : policy{.forced = options.rewrites,
             .otherwise = Use::if_it_pays,
             .frozen = options.freeze,
             .training = chosen.training},
      tuning(std::move(chosen)),
      kernels(tuning.kernels != nullptr ? *tuning.kernels : best_kernels()),
      reads_unaligned(only_weights(graph)),
      least_precision_(options.precision == "bf16" ? Dtype::bfloat16 : Dtype::float32),
      binder_(std::move(graph)) {}

void Family::show(const BatchPart& part, const std::function<void(const ir::Graph&)>& look) const {
  binder_.show(part.sizes, [&](const ir::Graph& whole) {
    part.cuts.empty() ? look(whole) : look(with_cuts(whole, part.cuts));
  });
}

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
                                 .keeps_sums = policy.training.is_backward,
                                 .interprets = true,
                                 .has_winograd = policy.use("winograd") != Use::never,
                                 .has_bf16_dots = policy.use("bf16_dots") != Use::never &&
                                                  machine_for(kernels, 1).bf16_dots != nullptr,
                                 .least_precision = least_precision_}),
                   {},
                   allow_guards,
                   cuts};
    if (policy.frozen) made.prelude = Prelude(rewrite::split_off_constants(made.graph));
    if (auto segments =
            cut_into_segments(made.graph, made.probed ? Use::never : policy.use("segments"));
        !segments.empty())
      made.segmented = std::make_unique<Segmented>(made.graph, std::move(segments));
    return std::make_shared<const Rewritten>(std::move(made));
  };
  return caches_.use()->rewritten.get(fits, make, kMostKept);
}

std::shared_ptr<const Runner> Family::runner_for(const BatchPart& part, int cores) const {
  constexpr std::size_t kMostKept = 6;
  return caches_.use()->parts.get(
      [&](const Runner& each) { return each.serves(part, cores); },
      [&] { return std::make_shared<const Runner>(*this, part, cores, false); }, kMostKept);
}

}  // namespace tailfuse::cpu
