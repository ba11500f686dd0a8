#include "tailfuse/program.h"

#include <cmath>
#include <list>
#include <mutex>
#include <utility>

#include "api/access.h"
#include "api/arguments.h"
#include "api/cuda_settings.h"
#include "api/frozen.h"
#include "api/out_of_memory.h"
#include "api/tooling.h"
#include "base/cpu_info.h"
#include "base/fork.h"
#include "base/parallel.h"
#include "cpu/dispatch.h"
#include "cpu/executable.h"
#include "cuda/runner.h"
#include "plan/batch_split.h"
#include "plan/strassen.h"

namespace tailfuse {
namespace {

[[maybe_unused]] const bool kTablesSurviveForks =
    finish_before_fork([] { plan::strassen_products(0); });

// The tensors of part `index` of a batch, where the part's graph has the nodes `ids` for them.
template <class Tensor>
std::vector<Tensor> part_of(std::vector<Tensor> tensors, const ir::Graph& part,
                            const std::vector<ir::Id>& ids, Index index) {
  for (int i = 0; i < length(tensors); ++i) {
    const Shape& shape = part[ids[i]].shape;
    if (std::exchange(tensors[i].shape, shape) != shape && index > 0)
      tensors[i].data += index * shape[0] * tensors[i].strides[0];
  }
  return tensors;
}

}  // namespace

struct WeightCache::State {
  ForkSafe<FrozenStore> store;
  cuda::WeightStore cuda_store;
};

WeightCache::WeightCache() : state_(std::make_shared<State>()) {}

struct Program::State {
  // What a plan depends on, beside the graph.
  struct Setting {
    Shape strides;  // Of all tensors in a row, since a network has hundreds.
    int threads = 1;
    bool guards_hold = true;

    bool operator==(const Setting&) const = default;
  };

  struct Rewritten : rewrite::Result {
    Prelude prelude{};
  };

  State(const ir::Graph& source, Options chosen, const tooling::CudaTuning& tuning,
        CpuTuning for_cpu, int core_count)
      : graph(source),
        options(std::move(chosen)),
        cpu_tuning(std::move(for_cpu)),
        cores(core_count),
        guarded(rewrite_for_cpu(true)),
        gpu_settings(cuda_settings(options, tuning)) {}

  void split_batch() {
    const plan::Use use = plan::policy_for(options.rewrites, options.freeze).split_batch;
    if (const auto split = plan::split_batch(graph, cores, use)) {
      part =
          std::make_unique<const State>(split->part, options, tooling::CudaTuning{}, cpu_tuning, 1);
      parts = split->parts;
    }
  }

  Rewritten rewrite_for_cpu(bool allow_guards) const {
    Rewritten made{rewrite::run(graph, options.rewrites, allow_guards,
                                {.frozen = options.freeze, .budgeted = true})};
    if (options.freeze) made.prelude = Prelude(rewrite::split_off_constants(made.graph));
    return made;
  }

  // Empty outputs need no work, and the rewritten graph does not have them.
  Setting setting(const std::vector<Input>& inputs, const std::vector<Output>& outputs,
                  int threads) const {
    Setting result{.strides = {}, .threads = thread_count(threads)};
    const auto end = std::back_inserter(result.strides);
    for (const Input& input : inputs) std::ranges::copy(input.strides, end);
    for (const Output& output : outputs) {
      if (element_count(output.shape) > 0) std::ranges::copy(output.strides, end);
    }
    result.guards_hold = std::ranges::all_of(guarded.guards, [&](const rewrite::Guard& guard) {
      return inputs[guard.source].data == nullptr || meets(inputs[guard.source], guard.condition);
    });
    return result;
  }

  const Rewritten& rewritten(const Setting& setting) const {
    if (setting.guards_hold) return guarded;
    const auto kept = caches.use();
    const std::scoped_lock lock(kept->unguarded_mutex);
    if (!kept->unguarded) kept->unguarded = rewrite_for_cpu(false);
    return *kept->unguarded;
  }

  // Of the sources and outputs of the rewritten graph.
  std::vector<Shape> plan_strides(const Setting& setting) const {
    std::vector<Shape> strides;
    auto next = setting.strides.begin();
    const auto take = [&](ir::Id id) {
      strides.emplace_back(next, next + length(graph[id].shape));
      next += length(graph[id].shape);
    };
    for (const ir::Id id : graph.sources()) take(id);
    std::ranges::move(rewritten(setting).prelude.strides(), std::back_inserter(strides));
    for (const ir::Id id : graph.outputs()) {
      if (element_count(graph[id].shape) > 0) take(id);
    }
    if (rewritten(setting).probed) strides.push_back({0});
    return strides;
  }

  std::shared_ptr<const cpu::Executable> executable(const Setting& setting) const {
    constexpr std::size_t kMostPlans = 16;
    const auto kept = caches.use();
    const std::scoped_lock lock(kept->mutex);
    auto& plans = kept->plans;
    const auto found =
        std::ranges::find_if(plans, [&](const auto& entry) { return entry.first == setting; });
    if (found != plans.end()) {
      plans.splice(plans.begin(), plans, found);
    } else {
      plan::Policy policy = plan::policy_for(options.rewrites, options.freeze);
      policy.probed = rewritten(setting).probed;
      plan::Machine machine = cpu::machine_for(kernels, setting.threads);
      machine.cores = cores;
      plan::Plan plan =
          cpu_tuning.planner(rewritten(setting).graph, plan_strides(setting), machine, policy);
      plans.emplace_front(setting, std::make_shared<cpu::Executable>(std::move(plan), kernels));
      if (plans.size() > kMostPlans) plans.pop_back();
    }
    return plans.front().second;
  }

  // Returns false if the probe has failed, or the folds are over budget.
  bool run_plan(const Setting& setting, const std::vector<Input>& inputs,
                const std::vector<Output>& outputs, const ForkSafe<FrozenStore>* store) const {
    // Until the end, as an executable's tables and the packed weights have locks too.
    const auto kept = caches.use();
    const auto weights = store != nullptr ? std::optional(store->use()) : std::nullopt;
    const Rewritten& chosen = rewritten(setting);
    std::vector<float*> buffers;
    buffers.reserve(chosen.graph.sources().size() + outputs.size() + 1);
    for (const Input& input : inputs)
      buffers.push_back(const_cast<float*>(input.data));  // No plan writes to a source.
    std::shared_ptr<Frozen> frozen;
    if (weights) {
      frozen = (*weights)->get(chosen.prelude, inputs, kernels, setting.threads);
      for (const Buffer& constant : frozen->constants) buffers.push_back(constant.get());
    }
    for (const Output& output : outputs) {
      if (element_count(output.shape) > 0) buffers.push_back(output.data);
    }
    float probe = 0;
    if (chosen.probed) buffers.push_back(&probe);
    const std::shared_ptr<const cpu::Executable> planned = executable(setting);
    const cpu::Report report =
        planned->run(std::move(buffers), setting.threads, frozen ? &frozen->packed : nullptr);
    if (cpu_tuning.observer) cpu_tuning.observer(planned->plan(), report);
    return std::isfinite(probe) && report.folds_hold;
  }

  void run_on_cpu(const std::vector<Input>& inputs, const std::vector<Output>& outputs, int threads,
                  const ForkSafe<FrozenStore>* store) const {
    if (part) {
      return parallel_for(parts, thread_count(threads), [&](Index index, int) {
        const ir::Graph& own = part->graph;
        part->run_on_cpu(part_of(inputs, own, own.sources(), index),
                         part_of(outputs, own, own.outputs(), index), 1, store);
      });
    }
    Setting chosen = setting(inputs, outputs, threads);
    if (run_plan(chosen, inputs, outputs, store)) return;
    chosen.guards_hold = false;
    run_plan(chosen, inputs, outputs, store);
  }

  std::string describe(const std::vector<Input>& inputs, const std::vector<Output>& outputs,
                       int threads) const {
    if (part) {
      const ir::Graph& own = part->graph;
      return concat("split_batch: ", parts, " parts, each of which one thread runs as follows\n",
                    part->describe(part_of(inputs, own, own.sources(), 0),
                                   part_of(outputs, own, own.outputs(), 0), 1));
    }
    const Setting chosen = setting(inputs, outputs, threads);
    return rewrite::describe(rewritten(chosen)) + rewritten(chosen).prelude.describe() +
           plan::describe(executable(chosen)->plan());
  }

  const cuda::Runner& cuda_runner() const {
    const auto kept = caches.use();
    const std::scoped_lock lock(kept->mutex);
    if (!kept->runner) kept->runner.emplace(graph, options.rewrites, gpu_settings);
    return *kept->runner;
  }

  // The program's own cache, which starts afresh when it is given other params.
  WeightCache own_weights(const std::vector<Input>& inputs) const {
    std::vector<const float*> params;
    for (int i = 0; i < length(inputs); ++i) {
      if (graph[graph.sources()[i]].op == ir::Op::param) params.push_back(inputs[i].data);
    }
    const auto kept = caches.use();
    const std::scoped_lock lock(kept->mutex);
    if (kept->latest_params != params) kept->latest_weights = WeightCache();
    kept->latest_params = std::move(params);
    return kept->latest_weights;
  }

  const ir::Graph graph;
  const Options options;
  const CpuTuning cpu_tuning;
  const int cores;  // That one run may use.
  const Rewritten guarded;
  const cpu::Kernels& kernels =
      cpu_tuning.kernels != nullptr ? *cpu_tuning.kernels : cpu::best_kernels();
  const cuda::Settings gpu_settings;
  std::unique_ptr<const State> part;  // If there is one, the CPU runs it `parts` times instead.
  Index parts = 0;

  struct Caches {
    std::mutex unguarded_mutex;
    std::optional<Rewritten> unguarded;
    std::mutex mutex;
    std::list<std::pair<Setting, std::shared_ptr<const cpu::Executable>>> plans;  // Latest first.
    std::vector<const float*> latest_params;
    WeightCache latest_weights;
    std::optional<cuda::Runner> runner;
  };
  ForkSafe<Caches> caches;
};

Program Access::compile(const Graph& graph, const Options& options,
                        const tooling::CudaTuning& tuning, const CpuTuning& cpu_tuning) try {
  require(options.precision == "fp32" || options.precision == "tf32",
          "option precision must be 'fp32' or 'tf32', not '", options.precision, "'");
  require(!ir(graph).outputs().empty(), "the graph has no outputs");
  Program program;
  const auto state =
      std::make_shared<Program::State>(ir(graph), options, tuning, cpu_tuning, cpu_info().cores);
  state->split_batch();
  program.state_ = state;
  return program;
} catch (const std::bad_alloc&) {
  fail_for_memory("compiling", ir(graph));
}

cuda::WeightStore& Access::cuda_store(WeightCache& weights) { return state(weights).cuda_store; }

const cuda::Runner& Access::cuda_runner(const Program& program) {
  return state(program).cuda_runner();
}

Program compile(const Graph& graph, const Options& options) {
  return Access::compile(graph, options, {});
}

void Program::run(const std::vector<Input>& inputs, const std::vector<Output>& outputs,
                  const RunOptions& options) const try {
  tooling::run(*this, inputs, outputs, options);
} catch (const std::bad_alloc&) {
  fail_for_memory("running", state_->graph);
}

void tooling::run(const Program& program, std::vector<Input> inputs, std::vector<Output> outputs,
                  const RunOptions& options) try {
  const auto& state = Access::state(program);
  const std::vector<Input> in = checked_inputs(state.graph, std::move(inputs));
  const std::vector<Output> out = checked_outputs(state.graph, std::move(outputs), in);
  std::optional<WeightCache> frozen;
  if (state.options.freeze)
    frozen = options.weights != nullptr ? *options.weights : state.own_weights(in);
  if (options.cuda) {
    return state.cuda_runner().run(in, out, *options.cuda,
                                   frozen ? &Access::state(*frozen).cuda_store : nullptr);
  }
  state.run_on_cpu(in, out, options.threads, frozen ? &Access::state(*frozen).store : nullptr);
} catch (const std::bad_alloc&) {
  fail_for_memory("running", Access::state(program).graph);
}

std::string Program::explain() const {
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  const ir::Graph& graph = state_->graph;
  for (const ir::Id id : graph.sources())
    inputs.push_back({nullptr, graph[id].shape, dense_strides(graph[id].shape)});
  for (const ir::Id id : graph.outputs())
    outputs.push_back({nullptr, graph[id].shape, dense_strides(graph[id].shape)});
  return tooling::explain(*this, inputs, outputs, 0);
}

std::string tooling::explain(const Program& program, const std::vector<Input>& inputs,
                             const std::vector<Output>& outputs, int threads) {
  const auto& state = Access::state(program);
  threads = thread_count(threads);
  return concat("kernels: ", state.kernels.name, " on ", threads,
                threads == 1 ? " thread\n" : " threads\n",
                state.describe(inputs, outputs, threads));
}

void empty_cache() {
  release_idle_buffers();
  cuda::trim_pools();
}

}  // namespace tailfuse
