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
#include "ir/dimensions.h"

namespace tailfuse {

struct WeightCache::State {
  ForkSafe<cpu::FrozenStore> cpu_store;
  cuda::WeightStore cuda_store;
};

WeightCache::WeightCache() : state_(std::make_shared<State>()) {}

namespace {

// What a program has in common at all sizes of its dimensions.
struct Common {
  Common(Options chosen, const tooling::CudaTuning& tuning, const cpu::Tuning& cpu_tuning)
      : options(std::move(chosen)),
        family(options, cpu_tuning),
        gpu_policy(cuda_policy(options, tuning)) {}

  // The program's own cache, which starts afresh when it is given other params.
  WeightCache own_weights(const ir::Graph& graph, const std::vector<Input>& inputs) const {
    std::vector<const float*> params;
    params.reserve(inputs.size());
    for (int i = 0; i < length(inputs); ++i) {
      const Node& source = graph[graph.sources()[i]];
      if (source.op == Op::param && source.formulas.empty()) params.push_back(inputs[i].data);
    }
    const auto kept = latest.use();
    const std::scoped_lock lock(kept->mutex);
    if (kept->params != params) kept->weights = WeightCache();
    kept->params = std::move(params);
    return kept->weights;
  }

  const Options options;
  const cpu::Family family;
  const cuda::Policy gpu_policy;
  const int cores = usable_cores();

  struct OwnWeights {
    std::mutex mutex;
    std::vector<const float*> params;
    WeightCache weights;
  };
  ForkSafe<OwnWeights> latest;
};

}  // namespace

// At one size of each dimension.
struct Program::State {
  State(ir::Graph source, std::shared_ptr<const Common> shared, bool takes_any)
      : graph(std::move(source)),
        common(std::move(shared)),
        takes_other_sizes(takes_any && !graph.dimensions.empty()),
        cpu_runner(graph, common->family, common->cores) {}

  const cuda::Runner& cuda_runner() const {
    const auto kept = caches.use();
    const std::scoped_lock lock(kept->mutex);
    if (!kept->runner) kept->runner.emplace(graph, common->options.rewrites, common->gpu_policy);
    return *kept->runner;
  }

  std::shared_ptr<const State> at(const Shape& sizes) const {
    return std::make_shared<State>(ir::checked_at(graph, sizes), common, false);
  }

  // Null if it is this one.
  template <class ShapeOf>
  std::shared_ptr<const State> fitting(std::size_t inputs, ShapeOf shape_of) const {
    if (!takes_other_sizes) return nullptr;
    require_count("input", graph.sources().size(), inputs);
    const Shape sizes = ir::sizes_from(graph, shape_of);
    if (sizes == graph.dimensions.sizes) return nullptr;
    return caches.use()->others.get(
        [&](const State& each) { return each.graph.dimensions.sizes == sizes; },
        [&] { return at(sizes); }, tooling::shapes_kept(graph.size()));
  }

  const ir::Graph graph;
  const std::shared_ptr<const Common> common;
  const bool takes_other_sizes;
  const cpu::Runner cpu_runner;

  struct Caches {
    std::mutex mutex;
    std::optional<cuda::Runner> runner;
    Latest<State> others;
  };
  ForkSafe<Caches> caches;
};

Program Access::compile(const Graph& graph, const Options& options,
                        const tooling::CudaTuning& tuning, const cpu::Tuning& cpu_tuning) try {
  check_options(options);
  require(!ir(graph).outputs().empty(), "the graph has no outputs");
  Program program;
  program.state_ = std::make_shared<Program::State>(
      ir(graph), std::make_shared<Common>(options, tuning, cpu_tuning), true);
  return program;
} catch (const std::bad_alloc&) {
  fail_for_memory("compiling", ir(graph));
}

Program Access::at(const Program& program, const Shape& sizes) try {
  require(sizes.size() == state(program).graph.dimensions.sizes.size(), "the graph has ",
          state(program).graph.dimensions.sizes.size(), " dimensions, not ", sizes.size());
  Program bound;
  bound.state_ = state(program).at(sizes);
  return bound;
} catch (const std::bad_alloc&) {
  fail_for_memory("compiling", state(program).graph);
}

const ir::Graph& Access::ir(const Program& program) { return state(program).graph; }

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
  const auto other = Access::state(program).fitting(
      inputs.size(), [&](int i) -> const Shape& { return inputs[i].shape; });
  const auto& state = other ? *other : Access::state(program);
  const std::vector<Input>& in = inputs = checked_inputs(state.graph, std::move(inputs));
  const std::vector<Output> out = checked_outputs(state.graph, std::move(outputs), in);
  std::optional<WeightCache> frozen;
  if (state.common->options.freeze)
    frozen =
        options.weights != nullptr ? *options.weights : state.common->own_weights(state.graph, in);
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

std::vector<Shape> Program::output_shapes(const std::vector<Shape>& inputs) const try {
  const auto other =
      state_->fitting(inputs.size(), [&](int i) -> const Shape& { return inputs[i]; });
  const ir::Graph& graph = (other ? *other : *state_).graph;
  check_input_shapes(graph, inputs);
  std::vector<Shape> shapes;
  for (const Id id : graph.outputs()) shapes.push_back(graph[id].shape);
  return shapes;
} catch (const std::bad_alloc&) {
  fail_for_memory("compiling", state_->graph);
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
