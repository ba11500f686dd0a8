#include "tailfuse/program.h"

#include <mutex>
#include <utility>

#include "api/access.h"
#include "api/arguments.h"
#include "api/out_of_memory.h"
#include "api/tooling.h"
#include "base/parallel.h"
#include "cpu/runner.h"
#include "cuda/runner.h"

namespace tailfuse {

struct WeightCache::State {
  ForkSafe<cpu::FrozenStore> cpu_store;
  cuda::WeightStore cuda_store;
};

WeightCache::WeightCache() : state_(std::make_shared<State>()) {}

struct Program::State {
  State(ir::Graph source, Options chosen, const tooling::CudaTuning& tuning,
        const cpu::Tuning& cpu_tuning)
      : graph(std::move(source)),
        options(std::move(chosen)),
        cpu_runner(graph, options, cpu_tuning, usable_cores()),
        gpu_policy(cuda_policy(options, tuning)) {}

  const cuda::Runner& cuda_runner() const {
    const auto kept = caches.use();
    const std::scoped_lock lock(kept->mutex);
    if (!kept->runner) kept->runner.emplace(graph, options.rewrites, gpu_policy);
    return *kept->runner;
  }

  // The program's own cache, which starts afresh when it is given other params.
  WeightCache own_weights(const std::vector<Input>& inputs) const {
    std::vector<const float*> params;
    params.reserve(inputs.size());
    for (int i = 0; i < length(inputs); ++i) {
      if (graph[graph.sources()[i]].op == Op::param) params.push_back(inputs[i].data);
    }
    const auto kept = caches.use();
    const std::scoped_lock lock(kept->mutex);
    if (kept->latest_params != params) kept->latest_weights = WeightCache();
    kept->latest_params = std::move(params);
    return kept->latest_weights;
  }

  const ir::Graph graph;
  const Options options;
  const cpu::Runner cpu_runner;
  const cuda::Policy gpu_policy;

  struct Caches {
    std::mutex mutex;
    std::vector<const float*> latest_params;
    WeightCache latest_weights;
    std::optional<cuda::Runner> runner;
  };
  ForkSafe<Caches> caches;
};

Program Access::compile(const Graph& graph, const Options& options,
                        const tooling::CudaTuning& tuning, const cpu::Tuning& cpu_tuning) try {
  check_options(options);
  require(!ir(graph).outputs().empty(), "the graph has no outputs");
  Program program;
  program.state_ = std::make_shared<Program::State>(ir(graph), options, tuning, cpu_tuning);
  return program;
} catch (const std::bad_alloc&) {
  fail_for_memory("compiling", ir(graph));
}

cuda::WeightStore& Access::cuda_store(WeightCache& weights) { return state(weights).cuda_store; }

const cuda::Runner& Access::cuda_runner(const Program& program) {
  return state(program).cuda_runner();
}

Program compile(const Graph& graph, const Options& options) {
  return Access::compile(graph, options, {}, {});
}

Program tooling::compile(const Graph& graph, const Options& options, const CudaTuning& tuning) {
  return Access::compile(graph, options, tuning, {});
}

void Program::run(const std::vector<Input>& inputs, const std::vector<Output>& outputs,
                  const RunOptions& options) const try {
  std::vector<Input> own = inputs;
  tooling::run(*this, own, outputs, options);
} catch (const std::bad_alloc&) {
  fail_for_memory("running", state_->graph);
}

Profile Program::profile(const std::vector<Input>& inputs, const std::vector<Output>& outputs,
                         const RunOptions& options) const {
  Profile profile;
  std::vector<Input> own = inputs;
  tooling::run(*this, own, outputs, options, &profile);
  return profile;
}

void tooling::run(const Program& program, std::vector<Input>& inputs, std::vector<Output> outputs,
                  const RunOptions& options, Profile* profile) try {
  std::optional<cpu::Stopwatch> watch;
  if (profile != nullptr) watch.emplace();
  require(!watch || !options.cuda, "a profile is of a run on the CPU, but CUDA options were given");
  const auto& state = Access::state(program);
  const std::vector<Input>& in = inputs = checked_inputs(state.graph, std::move(inputs));
  const std::vector<Output> out = checked_outputs(state.graph, std::move(outputs), in);
  std::optional<WeightCache> frozen;
  if (state.options.freeze)
    frozen = options.weights != nullptr ? *options.weights : state.own_weights(in);
  if (options.cuda) {
    return state.cuda_runner().run(in, out, *options.cuda,
                                   frozen ? &Access::state(*frozen).cuda_store : nullptr);
  }
  state.cpu_runner.run(in, out, options.threads,
                       frozen ? &Access::state(*frozen).cpu_store : nullptr,
                       {watch ? &*watch : nullptr});
  if (watch) *profile = std::move(*watch).finish(thread_count(options.threads));
} catch (const std::bad_alloc&) {
  fail_for_memory("running", Access::state(program).graph);
}

std::string Program::explain() const {
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  const ir::Graph& graph = state_->graph;
  for (const Id id : graph.sources())
    inputs.push_back({nullptr, graph[id].shape, dense_strides(graph[id].shape)});
  for (const Id id : graph.outputs())
    outputs.push_back({nullptr, graph[id].shape, dense_strides(graph[id].shape)});
  return tooling::explain(*this, inputs, outputs, 0);
}

std::string tooling::explain(const Program& program, const std::vector<Input>& inputs,
                             const std::vector<Output>& outputs, int threads) {
  return Access::state(program).cpu_runner.explain(inputs, outputs, threads);
}

void empty_cache() {
  release_idle_buffers();
  cuda::trim_pools();
}

}  // namespace tailfuse
