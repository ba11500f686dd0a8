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
  Common(const ir::Graph& graph, Options chosen, const tooling::CudaTuning& tuning,
         const cpu::Tuning& cpu_tuning)
      : options(std::move(chosen)),
        family(graph, options, cpu_tuning),
        gpu_policy(cuda_policy(options, tuning)) {}

  // The program's own cache, which starts afresh when it is given other params.
  WeightCache own_weights(const std::vector<TypedInput>& inputs) const {
    const ir::Graph& graph = family.graph();
    std::vector<const void*> params;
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
    std::vector<const void*> params;
    WeightCache weights;
  };
  ForkSafe<OwnWeights> latest;
};

}  // namespace

// At one size of each dimension.
struct Program::State {
  State(std::shared_ptr<const Common> shared, const Shape& sizes, bool takes_any)
      : common(std::move(shared)),
        takes_other_sizes(takes_any && !sizes.empty()),
        cpu_runner(common->family, {sizes}, common->cores, true) {}

  const ir::Graph& graph() const { return common->family.graph(); }  // At its example sizes.
  const ir::Ends& ends() const { return cpu_runner.ends(); }

  const cuda::Runner& cuda_runner() const {
    const auto kept = caches.use();
    const std::scoped_lock lock(kept->mutex);
    if (!kept->runner) {
      kept->graph = graph().at(ends().sizes);
      kept->runner.emplace(kept->graph, common->options.rewrites, common->gpu_policy);
    }
    return *kept->runner;
  }

  std::shared_ptr<const State> at(const Shape& sizes) const {
    return std::make_shared<State>(common, sizes, false);
  }

  // Null if it is this one.
  template <class ShapeOf>
  std::shared_ptr<const State> fitting(std::size_t inputs, ShapeOf shape_of) const {
    if (!takes_other_sizes) return nullptr;
    require_count("input", graph().sources().size(), inputs);
    const Shape sizes = ir::sizes_from(graph(), shape_of);
    if (sizes == ends().sizes) return nullptr;
    return caches.use()->others.get([&](const State& each) { return each.ends().sizes == sizes; },
                                    [&] { return at(sizes); },
                                    tooling::shapes_kept(graph().size()));
  }

  const std::shared_ptr<const Common> common;
  const bool takes_other_sizes;
  const cpu::Runner cpu_runner;

  struct Caches {
    std::mutex mutex;
    ir::Graph graph;  // The GPU's runner refers to it.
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
      std::make_shared<Common>(ir(graph), options, tuning, cpu_tuning), ir(graph).dimensions.sizes,
      true);
  return program;
} catch (const std::bad_alloc&) {
  fail_for_memory("compiling", ir(graph));
}

Program Access::at(const Program& program, const Shape& sizes) try {
  const std::size_t count = ends(program).sizes.size();
  require(sizes.size() == count, "the graph has ", count, " dimensions, not ", sizes.size());
  Program bound;
  bound.state_ = state(program).at(sizes);
  return bound;
} catch (const std::bad_alloc&) {
  fail_for_memory("compiling", ir(program));
}

const ir::Graph& Access::ir(const Program& program) { return state(program).graph(); }

const ir::Ends& Access::ends(const Program& program) { return state(program).ends(); }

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
  std::vector<TypedInput> own = typed(inputs);
  tooling::run(*this, own, typed(outputs), options);
} catch (const std::bad_alloc&) {
  fail_for_memory("running", state_->graph());
}

void Program::run_typed(const std::vector<TypedInput>& inputs,
                        const std::vector<TypedOutput>& outputs, const RunOptions& options) const
    try {
  std::vector<TypedInput> own = inputs;
  tooling::run(*this, own, outputs, options);
} catch (const std::bad_alloc&) {
  fail_for_memory("running", state_->graph());
}

Profile Program::profile(const std::vector<Input>& inputs, const std::vector<Output>& outputs,
                         const RunOptions& options) const {
  return profile_typed(typed(inputs), typed(outputs), options);
}

Profile Program::profile_typed(const std::vector<TypedInput>& inputs,
                               const std::vector<TypedOutput>& outputs,
                               const RunOptions& options) const {
  Profile profile;
  std::vector<TypedInput> own = inputs;
  tooling::run(*this, own, outputs, options, &profile);
  return profile;
}

void tooling::run(const Program& program, std::vector<TypedInput>& inputs,
                  std::vector<TypedOutput> outputs, const RunOptions& options,
                  Profile* profile) try {
  std::optional<cpu::Stopwatch> watch;
  if (profile != nullptr) watch.emplace();
  require(!watch || !options.cuda, "a profile is of a run on the CPU, but CUDA options were given");
  const auto other = Access::state(program).fitting(
      inputs.size(), [&](int i) -> const Shape& { return inputs[i].shape; });
  const auto& state = other ? *other : Access::state(program);
  static const std::vector<bool> kNone;
  const std::vector<TypedInput>& in = inputs =
      checked_inputs(state.graph(), state.ends(), std::move(inputs),
                     options.cuda ? kNone : state.common->family.reads_unaligned);
  const std::vector<TypedOutput> out =
      checked_outputs(state.graph(), state.ends(), std::move(outputs), in);
  std::optional<WeightCache> frozen;
  if (state.common->options.freeze)
    frozen = options.weights != nullptr ? *options.weights : state.common->own_weights(in);
  if (options.cuda) {
    return state.cuda_runner().run(in, out, *options.cuda,
                                   frozen ? &Access::state(*frozen).cuda_store : nullptr);
  }
  state.cpu_runner.run(in, out, options.threads,
                       frozen ? &Access::state(*frozen).cpu_store : nullptr,
                       {watch ? &*watch : nullptr});
  if (watch) *profile = std::move(*watch).finish(thread_count(options.threads));
} catch (const std::bad_alloc&) {
  const auto& state = Access::state(program);
  state.common->family.show({state.ends().sizes},
                            [](const ir::Graph& graph) { fail_for_memory("running", graph); });
}

std::vector<Shape> Program::output_shapes(const std::vector<Shape>& inputs) const try {
  const auto other =
      state_->fitting(inputs.size(), [&](int i) -> const Shape& { return inputs[i]; });
  const ir::Ends& ends = (other ? *other : *state_).ends();
  check_input_shapes(state_->graph(), ends, inputs);
  return ends.output_shapes();
} catch (const std::bad_alloc&) {
  fail_for_memory("compiling", state_->graph());
}

std::string Program::explain() const {
  std::vector<TypedInput> inputs;
  std::vector<TypedOutput> outputs;
  const ir::Graph& graph = state_->graph();
  for (const Axes& shape : state_->ends().sources) {
    inputs.emplace_back(nullptr, graph[graph.sources()[inputs.size()]].dtype, Shape(shape),
                        dense_strides(Shape(shape)));
  }
  for (const Shape& shape : state_->ends().output_shapes())
    outputs.emplace_back(nullptr, graph[graph.outputs()[outputs.size()]].dtype, shape,
                         dense_strides(shape));
  return tooling::explain(*this, inputs, outputs, 0);
}

std::string tooling::explain(const Program& program, const std::vector<TypedInput>& inputs,
                             const std::vector<TypedOutput>& outputs, int threads) {
  return Access::state(program).cpu_runner.explain(inputs, outputs, threads);
}

bool tooling::reads_unaligned(const Program& program, int source) {
  return Access::state(program).common->family.reads_unaligned.at(source);
}

void empty_cache() {
  release_idle_buffers();
  cuda::trim_pools();
}

}  // namespace tailfuse
