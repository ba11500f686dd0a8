#include "cpu/runner.h"

#include <numeric>
#include <utility>

#include "base/parallel.h"
#include "cpu/dispatch.h"

namespace tailfuse::cpu {
namespace {

bool meets(const TypedInput& input, const void* data, const Shape& shape,
           rewrite::Condition condition) {
  const rewrite::Interval interval = rewrite::interval_of(condition);
  Shape index(shape.size());
  do {
    const float value = float_at(
        data, std::inner_product(index.begin(), index.end(), input.strides.begin(), Index{0}),
        input.dtype);
    if (!interval.contains(value)) return false;
  } while (advance(index, shape));
  return true;
}

// Whether no stage of it is worth a second thread.
bool is_tiny(const ir::Graph& graph) {
  constexpr Index kMostElements = 1024;
  for (Id id = 0; id < graph.size(); ++id) {
    if (element_count(graph[id].shape) > kMostElements) return false;
  }
  return true;
}

constexpr Index kLastPart = -1;

// Where that part of a batch starts. `shape` is the part's, and may be that of the whole tensor.
template <class Data>
Data* start_of(const TypedView<Data>& whole, const Axes& shape, Index part) {
  if (shape.empty() || shape[0] == whole.shape[0]) return whole.data;
  const Index rows = part == kLastPart ? whole.shape[0] - shape[0] : part * shape[0];
  return advanced(whole.data, rows * whole.strides[0], whole.dtype);
}

}  // namespace

std::vector<std::string_view> option_names() {
  std::vector<std::string_view> names;
  for (const Algorithm& algorithm : algorithms().subspan(1)) names.emplace_back(algorithm.option);
  names.insert(names.end(), {"planar", "merge_axes", "split_batch", "segments", "carry_rows",
                             "overwrite_input"});
  return names;
}

Runner::Runner(const Family& family, BatchPart served, int cores, bool may_split)
    : family_(family), cores_(cores), served_(std::move(served)) {
  const Policy& policy = family.policy;
  std::optional<BatchSplit> split;
  family.show(served_, [&](const ir::Graph& graph) {
    ends_ = ir::Ends(graph);
    is_tiny_ = is_tiny(graph);
    // Each part would fold and pack the weights again, unless they are frozen.
    if (may_split && (policy.frozen || policy.forced.contains("split_batch")))
      split = split_batch(graph, cores, policy.use("split_batch"));
    if (!split) guarded_ = family.rewritten(graph, served_.cuts, true);
  });
  if (!split) return;
  parts_ = split->parts;
  part_ = family.runner_for(split->part, 1);
  if (split->rest) rest_ = family.runner_for(*split->rest, cores);
}

// Empty outputs need no work, and the rewritten graph does not have them.
Runner::Key Runner::key_of(const std::vector<TypedInput>& inputs,
                           const std::vector<TypedOutput>& outputs, Index part, int threads) const {
  Key key{.strides = {}, .threads = threads};
  key.strides.resize(kMaxRank * (inputs.size() + outputs.size()));
  auto end = key.strides.begin();
  const auto add = [&](const Shape& strides) {
    for (const Index stride : strides) *end++ = stride;
  };
  for (const TypedInput& input : inputs) add(input.strides);
  for (const TypedOutput& output : outputs) {
    if (element_count(output.shape) > 0) add(output.strides);
  }
  key.strides.erase(end, key.strides.end());
  key.guards_hold = std::ranges::all_of(guarded_->guards, [&](const rewrite::Guard& guard) {
    const TypedInput& input = inputs[guard.source];
    const Axes& shape = ends_.sources[guard.source];
    return input.data == nullptr ||
           meets(input, start_of(input, shape, part), Shape(shape), guard.condition);
  });
  return key;
}

// Of the sources and outputs of the rewritten graph.
std::vector<Shape> Runner::strides_of(const Key& key, const Rewritten& rewritten) const {
  std::vector<Shape> strides;
  auto next = key.strides.begin();
  const auto take = [&](const Axes& shape) {
    strides.emplace_back(next, next + length(shape));
    next += length(shape);
  };
  for (const Axes& shape : ends_.sources) take(shape);
  std::ranges::move(rewritten.prelude.strides(), std::back_inserter(strides));
  for (const Axes& shape : ends_.outputs) {
    if (element_count(shape) > 0) take(shape);
  }
  if (rewritten.probed) strides.push_back({0});
  return strides;
}

Schedule Runner::schedule(ir::Graph graph, const std::vector<Shape>& strides, const Key& key,
                          Policy policy) const {
  policy.hurries = !ends_.sizes.empty();
  policy.training.saved_outputs = static_cast<int>(
      std::count_if(ends_.outputs.end() - policy.training.saved_outputs, ends_.outputs.end(),
                    [](const Axes& shape) { return element_count(shape) > 0; }));
  Machine machine = machine_for(family_.kernels, key.threads);
  machine.cores = cores_;
  return family_.tuning.planner(std::move(graph), strides, machine, policy);
}

void Runner::walk_segments(const Key& key, std::span<void* const> buffers, bool shares_plans,
                           const Segmented::Visit& visit) const {
  const auto planner = [&](ir::Graph graph, const std::vector<Shape>& strides) {
    Policy policy = family_.policy;
    policy.most_error = 0;
    policy.training.saved_outputs = 0;  // A segment has outputs of its own.
    return std::make_shared<const Executable>(schedule(std::move(graph), strides, key, policy),
                                              family_.kernels);
  };
  guarded_->segmented->walk(
      {ends_.sizes, strides_of(key, *guarded_), buffers, {key.threads, cores_}, shares_plans},
      planner, visit);
}

std::shared_ptr<const Runner::Planned> Runner::planned(const Key& key) const {
  constexpr std::size_t kMostKept = 16;
  constexpr std::size_t kMostReady = 4;
  const auto make = [&] {
    auto chosen = guarded_;
    if (!key.guards_hold) {
      family_.show(served_, [&](const ir::Graph& graph) {
        chosen = family_.rewritten(graph, served_.cuts, false);
      });
    }
    Policy policy = family_.policy;
    policy.probed = chosen->probed;
    Schedule plan = schedule(chosen->graph.at(ends_.sizes), strides_of(key, *chosen), key, policy);
    return std::shared_ptr<const Planned>(
        new Planned{key, chosen, {std::move(plan), family_.kernels}});
  };
  const auto kept = plans_.use();
  auto found = kept->get([&](const Planned& each) { return each.key == key; }, make, kMostKept);
  if (const auto older = kept->at(kMostReady)) older->executable.rest();
  return found;
}

// Returns false if the probe has failed, or the folds are over budget.
bool Runner::attempt(const Key& key, const std::vector<TypedInput>& inputs,
                     const std::vector<TypedOutput>& outputs, Index part,
                     const ForkSafe<FrozenStore>* store, Stopwatch::Lane timing) const {
  // Until the end, as an executable's tables and the packed weights have locks too.
  const auto kept = plans_.use();
  const auto weights = store != nullptr ? std::optional(store->use()) : std::nullopt;
  const std::shared_ptr<const Planned> plan = has_segments(key) ? nullptr : planned(key);
  const Rewritten& chosen = plan ? *plan->rewritten : *guarded_;
  std::vector<void*> buffers;
  buffers.reserve(chosen.graph.sources().size() + outputs.size() + 1);
  for (int i = 0; i < length(inputs); ++i)  // No plan writes to a source.
    buffers.push_back(const_cast<void*>(start_of(inputs[i], ends_.sources[i], part)));
  std::shared_ptr<const Frozen> frozen;
  if (weights) {
    frozen = (*weights)->get(chosen.prelude, inputs, family_.kernels, key.threads);
    for (const auto& constant : frozen->constants) buffers.push_back(constant->data.get());
  }
  for (int i = 0; i < length(outputs); ++i) {
    if (element_count(outputs[i].shape) > 0)
      buffers.push_back(start_of(outputs[i], ends_.outputs[i], part));
  }
  float probe = 0;
  if (chosen.probed) buffers.push_back(&probe);
  Report report;
  const auto run_plan = [&](const Executable& executable, std::span<void* const> own) {
    report = executable.run(own, key.threads, frozen ? frozen->packed.get() : nullptr, timing,
                            family_.caution.get());
    if (family_.tuning.observer) family_.tuning.observer(executable.plan(), report);
    timing.first_stage += length(executable.plan().stages);
  };
  if (plan) {
    run_plan(plan->executable, buffers);
  } else {
    keep_threads_for(key.threads,
                     [&] { walk_segments(key, buffers, timing.watch == nullptr, run_plan); });
  }
  if (!std::isfinite(probe) || !report.folds_hold) return false;
  family_.caution.learn(report.best_guess);
  return true;
}

void Runner::run_part(const std::vector<TypedInput>& inputs,
                      const std::vector<TypedOutput>& outputs, Index part, int threads,
                      const ForkSafe<FrozenStore>* frozen, Stopwatch::Lane timing) const {
  Key key = key_of(inputs, outputs, part, threads);
  if (attempt(key, inputs, outputs, part, frozen, timing)) return;
  key.guards_hold = false;
  attempt(key, inputs, outputs, part, frozen, timing);
}

void Runner::run(const std::vector<TypedInput>& inputs, const std::vector<TypedOutput>& outputs,
                 int threads, const ForkSafe<FrozenStore>* frozen, Stopwatch::Lane timing) const {
  // Asking the system for its cores would take a tenth of such a call.
  threads = threads == 0 && is_tiny_ ? 1 : thread_count(threads);
  if (!part_) return run_part(inputs, outputs, 0, threads, frozen, timing);
  if (rest_) rest_->run_part(inputs, outputs, kLastPart, threads, frozen, timing);
  parallel_for(parts_, threads, [&](Index index, int worker) {
    part_->run_part(inputs, outputs, index, 1, frozen, {timing.watch, worker});
  });
  // Its plan has run many times, but its shape has come only once.
  if (ends_.sizes.empty() || part_->has_served_.exchange(true)) return;
  const auto kept = part_->plans_.use();
  if (const auto latest = kept->at(0)) latest->executable.rest();
}

std::string Runner::explain(const std::vector<TypedInput>& inputs,
                            const std::vector<TypedOutput>& outputs, int threads) const {
  threads = thread_count(threads);
  std::string text = concat("kernels: ", family_.kernels.name, " on ", threads,
                            threads == 1 ? " thread\n" : " threads\n");
  if (!part_) return text + explain_part(inputs, outputs, threads);
  text += concat("split_batch: ", parts_, " parts, each of which one thread runs as follows\n",
                 part_->explain_part(inputs, outputs, 1));
  if (!rest_) return text;
  return concat(text, "split_batch: all threads run the rest as follows\n",
                rest_->explain_part(inputs, outputs, threads));
}

std::string Runner::explain_part(const std::vector<TypedInput>& inputs,
                                 const std::vector<TypedOutput>& outputs, int threads) const {
  const Key key = key_of(inputs, outputs, 0, threads);
  if (has_segments(key)) {
    std::string text = rewrite::describe(*guarded_) + guarded_->prelude.describe();
    int segments = 0;
    int stages = 0;
    walk_segments(key, {}, false, [&](const Executable& each, std::span<void* const>) {
      text += concat("segment ", ++segments, "\n", describe(each.plan(), stages));
      stages += length(each.plan().stages);
    });
    return text;
  }
  const auto kept = plans_.use();
  const auto plan = planned(key);
  return rewrite::describe(*plan->rewritten) + plan->rewritten->prelude.describe() +
         describe(plan->executable.plan());
}

}  // namespace tailfuse::cpu
