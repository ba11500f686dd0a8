#include "cpu/runner.h"

#include <numeric>
#include <utility>

#include "base/parallel.h"
#include "cpu/dispatch.h"

namespace tailfuse::cpu {
namespace {

bool meets(const Input& input, rewrite::Condition condition) {
  const rewrite::Interval interval = rewrite::interval_of(condition);
  Shape index(input.shape.size());
  do {
    const float value =
        input.data[std::inner_product(index.begin(), index.end(), input.strides.begin(), Index{0})];
    if (!interval.contains(value)) return false;
  } while (advance(index, input.shape));
  return true;
}

// The tensors of part `index` of a batch, where the part's graph has the nodes `ids` for them.
template <class View>
std::vector<View> part_of(std::vector<View> tensors, const ir::Graph& part,
                          const std::vector<Id>& ids, Index index) {
  for (int i = 0; i < length(tensors); ++i) {
    const Shape& shape = part[ids[i]].shape;
    if (std::exchange(tensors[i].shape, shape) != shape && index > 0)
      tensors[i].data += index * shape[0] * tensors[i].strides[0];
  }
  return tensors;
}

}  // namespace

std::vector<std::string_view> option_names() {
  std::vector<std::string_view> names;
  for (const Algorithm& algorithm : algorithms().subspan(1)) names.emplace_back(algorithm.option);
  names.insert(names.end(),
               {"planar", "merge_axes", "split_batch", "carry_rows", "overwrite_input"});
  return names;
}

Runner::Runner(const ir::Graph& graph, const Options& options, Tuning tuning, int cores,
               bool may_split)
    : graph_(graph),
      policy_{.forced = options.rewrites, .otherwise = Use::if_it_pays, .frozen = options.freeze},
      tuning_(std::move(tuning)),
      cores_(cores),
      guarded_(rewrite(true)),
      kernels_(tuning_.kernels != nullptr ? *tuning_.kernels : best_kernels()) {
  // Each part would fold and pack the weights again, unless they are frozen.
  if (may_split && (options.freeze || options.rewrites.contains("split_batch")))
    split_ = split_batch(graph, cores, policy_.use("split_batch"));
  if (split_) part_ = std::make_unique<const Runner>(split_->part, options, tuning_, 1, false);
}

Runner::Rewritten Runner::rewrite(bool allow_guards) const {
  Rewritten made{rewrite::run(graph_, policy_.forced, allow_guards,
                              {.frozen = policy_.frozen,
                               .budgeted = true,
                               .interprets = true,
                               .has_winograd = policy_.use("winograd") != Use::never})};
  if (policy_.frozen) made.prelude = Prelude(rewrite::split_off_constants(made.graph));
  return made;
}

const Runner::Rewritten& Runner::rewritten(const Key& key) const {
  if (key.guards_hold) return guarded_;
  const auto kept = caches_.use();
  const std::scoped_lock lock(kept->unguarded_mutex);
  if (!kept->unguarded) kept->unguarded = rewrite(false);
  return *kept->unguarded;
}

// Empty outputs need no work, and the rewritten graph does not have them.
Runner::Key Runner::key_of(const std::vector<Input>& inputs, const std::vector<Output>& outputs,
                           int threads) const {
  Key key{.strides = {}, .threads = threads};
  key.strides.reserve(kMaxRank * (inputs.size() + outputs.size()));
  const auto end = std::back_inserter(key.strides);
  for (const Input& input : inputs) std::ranges::copy(input.strides, end);
  for (const Output& output : outputs) {
    if (element_count(output.shape) > 0) std::ranges::copy(output.strides, end);
  }
  key.guards_hold = std::ranges::all_of(guarded_.guards, [&](const rewrite::Guard& guard) {
    return inputs[guard.source].data == nullptr || meets(inputs[guard.source], guard.condition);
  });
  return key;
}

// Of the sources and outputs of the rewritten graph.
std::vector<Shape> Runner::strides_of(const Key& key) const {
  std::vector<Shape> strides;
  auto next = key.strides.begin();
  const auto take = [&](Id id) {
    strides.emplace_back(next, next + length(graph_[id].shape));
    next += length(graph_[id].shape);
  };
  for (const Id id : graph_.sources()) take(id);
  std::ranges::move(rewritten(key).prelude.strides(), std::back_inserter(strides));
  for (const Id id : graph_.outputs()) {
    if (element_count(graph_[id].shape) > 0) take(id);
  }
  if (rewritten(key).probed) strides.push_back({0});
  return strides;
}

std::shared_ptr<const Executable> Runner::executable(const Key& key) const {
  constexpr std::size_t kMostKept = 16;
  constexpr std::size_t kMostReady = 4;
  const auto kept = caches_.use();
  const std::scoped_lock lock(kept->mutex);
  auto& all = kept->executables;
  const auto found = std::ranges::find_if(all, [&](const auto& each) { return each.first == key; });
  if (found != all.end()) {
    all.splice(all.begin(), all, found);
  } else {
    Policy policy = policy_;
    policy.probed = rewritten(key).probed;
    Machine machine = machine_for(kernels_, key.threads);
    machine.cores = cores_;
    Schedule plan = tuning_.planner(rewritten(key).graph, strides_of(key), machine, policy);
    all.emplace_front(key, std::make_shared<Executable>(std::move(plan), kernels_));
    if (all.size() > kMostKept) all.pop_back();
  }
  if (all.size() > kMostReady) std::next(all.begin(), kMostReady)->second->rest();
  return all.front().second;
}

// Returns false if the probe has failed, or the folds are over budget.
bool Runner::attempt(const Key& key, const std::vector<Input>& inputs,
                     const std::vector<Output>& outputs, const ForkSafe<FrozenStore>* store,
                     Stopwatch::Lane timing) const {
  // Until the end, as an executable's tables and the packed weights have locks too.
  const auto kept = caches_.use();
  const auto weights = store != nullptr ? std::optional(store->use()) : std::nullopt;
  const Rewritten& chosen = rewritten(key);
  std::vector<float*> buffers;
  buffers.reserve(chosen.graph.sources().size() + outputs.size() + 1);
  for (const Input& input : inputs)
    buffers.push_back(const_cast<float*>(input.data));  // No plan writes to a source.
  std::shared_ptr<Frozen> frozen;
  if (weights) {
    frozen = (*weights)->get(chosen.prelude, inputs, kernels_, key.threads);
    for (const Buffer& constant : frozen->constants) buffers.push_back(constant.get());
  }
  for (const Output& output : outputs) {
    if (element_count(output.shape) > 0) buffers.push_back(output.data);
  }
  float probe = 0;
  if (chosen.probed) buffers.push_back(&probe);
  const std::shared_ptr<const Executable> planned = executable(key);
  const Report report =
      planned->run(buffers, key.threads, frozen ? &frozen->packed : nullptr, timing);
  if (tuning_.observer) tuning_.observer(planned->plan(), report);
  return std::isfinite(probe) && report.folds_hold;
}

void Runner::run(const std::vector<Input>& inputs, const std::vector<Output>& outputs, int threads,
                 const ForkSafe<FrozenStore>* frozen, Stopwatch::Lane timing) const {
  if (split_) {
    const ir::Graph& own = split_->part;
    return parallel_for(split_->parts, thread_count(threads), [&](Index index, int worker) {
      part_->run(part_of(inputs, own, own.sources(), index),
                 part_of(outputs, own, own.outputs(), index), 1, frozen, {timing.watch, worker});
    });
  }
  Key key = key_of(inputs, outputs, thread_count(threads));
  if (attempt(key, inputs, outputs, frozen, timing)) return;
  key.guards_hold = false;
  attempt(key, inputs, outputs, frozen, timing);
}

std::string Runner::explain(const std::vector<Input>& inputs, const std::vector<Output>& outputs,
                            int threads) const {
  threads = thread_count(threads);
  std::string text = concat("kernels: ", kernels_.name, " on ", threads,
                            threads == 1 ? " thread\n" : " threads\n");
  if (split_)
    text += concat("split_batch: ", split_->parts,
                   " parts, each of which one thread runs as follows\n");
  const Runner& each = part_ ? *part_ : *this;
  const Key key = each.key_of(part_of(inputs, each.graph_, each.graph_.sources(), 0), outputs,
                              part_ ? 1 : threads);
  return text + rewrite::describe(each.rewritten(key)) + each.rewritten(key).prelude.describe() +
         describe(each.executable(key)->plan());
}

}  // namespace tailfuse::cpu
