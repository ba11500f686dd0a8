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
#include "base/parallel.h"
#include "cpu/dispatch.h"
#include "cpu/executable.h"
#include "cuda/runner.h"

namespace tailfuse {

struct WeightCache::State {
  FrozenStore store;
  cuda::WeightStore cuda_store;
};

WeightCache::WeightCache() : state_(std::make_shared<State>()) {}

struct Program::State {
  // What a plan depends on, beside the graph.
  struct Setting {
    std::vector<Shape> strides;
    int threads = 1;
    bool guards_hold = true;

    bool operator==(const Setting&) const = default;
  };

  struct Rewritten : rewrite::Result {
    Prelude prelude{};
  };

  State(const ir::Graph& source, Options chosen, const tooling::CudaTuning& tuning)
      : graph(source),
        options(std::move(chosen)),
        guarded(rewrite_for_cpu(true)),
        gpu_settings(cuda_settings(options, tuning)) {}

  Rewritten rewrite_for_cpu(bool allow_guards) const {
    Rewritten made{rewrite::run(graph, options.rewrites, allow_guards, {.frozen = options.freeze})};
    if (options.freeze) made.prelude = Prelude(rewrite::split_off_constants(made.graph));
    return made;
  }

  // Empty outputs need no work, and the rewritten graph does not have them.
  Setting setting(const std::vector<Input>& inputs, const std::vector<Output>& outputs,
                  int threads) const {
    Setting result{.strides = {}, .threads = thread_count(threads)};
    result.strides.reserve(inputs.size() + outputs.size());
    for (const Input& input : inputs) result.strides.push_back(input.strides);
    for (const Output& output : outputs) {
      if (element_count(output.shape) > 0) result.strides.push_back(output.strides);
    }
    result.guards_hold = std::ranges::all_of(guarded.guards, [&](const rewrite::Guard& guard) {
      return inputs[guard.source].data == nullptr || meets(inputs[guard.source], guard.condition);
    });
    return result;
  }

  const Rewritten& rewritten(const Setting& setting) const {
    if (setting.guards_hold) return guarded;
    std::call_once(unguarded_once, [&] { unguarded = rewrite_for_cpu(false); });
    return unguarded;
  }

  std::shared_ptr<const cpu::Executable> executable(const Setting& setting) const {
    constexpr std::size_t kMostPlans = 16;
    const std::scoped_lock lock(mutex);
    const auto found =
        std::ranges::find_if(plans, [&](const auto& entry) { return entry.first == setting; });
    if (found != plans.end()) {
      plans.splice(plans.begin(), plans, found);
    } else {
      std::vector<Shape> strides = setting.strides;
      const std::vector<Shape> constants = rewritten(setting).prelude.strides();
      strides.insert(strides.begin() + length(graph.sources()), constants.begin(), constants.end());
      if (rewritten(setting).probed) strides.push_back({0});
      plan::Policy policy = plan::policy_for(options.rewrites, options.freeze);
      policy.probed = rewritten(setting).probed;
      plan::Plan plan = plan::make_plan(rewritten(setting).graph, strides,
                                        cpu::machine_for(kernels, setting.threads), policy);
      plans.emplace_front(setting, std::make_shared<cpu::Executable>(std::move(plan), kernels));
      if (plans.size() > kMostPlans) plans.pop_back();
    }
    return plans.front().second;
  }

  // Returns false if the probe has failed.
  bool run_on_cpu(const Setting& setting, const std::vector<Input>& inputs,
                  const std::vector<Output>& outputs, FrozenStore* store) const {
    const Rewritten& chosen = rewritten(setting);
    std::vector<float*> buffers;
    buffers.reserve(chosen.graph.sources().size() + outputs.size() + 1);
    for (const Input& input : inputs)
      buffers.push_back(const_cast<float*>(input.data));  // No plan writes to a source.
    std::shared_ptr<Frozen> frozen;
    if (store != nullptr) {
      frozen = store->get(chosen.prelude, inputs, kernels, setting.threads);
      for (const Buffer& constant : frozen->constants) buffers.push_back(constant.get());
    }
    for (const Output& output : outputs) {
      if (element_count(output.shape) > 0) buffers.push_back(output.data);
    }
    float probe = 0;
    if (chosen.probed) buffers.push_back(&probe);
    executable(setting)->run(std::move(buffers), setting.threads,
                             frozen ? &frozen->packed : nullptr);
    return std::isfinite(probe);
  }

  const cuda::Runner& cuda_runner() const {
    const std::scoped_lock lock(mutex);
    if (!runner) runner.emplace(graph, options.rewrites, gpu_settings);
    return *runner;
  }

  // The program's own cache, which starts afresh when it is given other params.
  WeightCache own_weights(const std::vector<Input>& inputs) const {
    std::vector<const float*> params;
    for (int i = 0; i < length(inputs); ++i) {
      if (graph[graph.sources()[i]].op == ir::Op::param) params.push_back(inputs[i].data);
    }
    const std::scoped_lock lock(mutex);
    if (std::exchange(latest_params, params) != params) latest_weights = WeightCache();
    return latest_weights;
  }

  const ir::Graph graph;
  const Options options;
  const Rewritten guarded;
  const cpu::Kernels& kernels = cpu::best_kernels();
  const cuda::Settings gpu_settings;

  mutable std::once_flag unguarded_once;
  mutable Rewritten unguarded;
  mutable std::mutex mutex;
  mutable std::list<std::pair<Setting, std::shared_ptr<const cpu::Executable>>>
      plans;  // Latest first.
  mutable std::vector<const float*> latest_params;
  mutable WeightCache latest_weights;
  mutable std::optional<cuda::Runner> runner;
};

Program Access::compile(const Graph& graph, const Options& options,
                        const tooling::CudaTuning& tuning) try {
  require(options.precision == "fp32" || options.precision == "tf32",
          "option precision must be 'fp32' or 'tf32', not '", options.precision, "'");
  require(!ir(graph).outputs().empty(), "the graph has no outputs");
  Program program;
  program.state_ = std::make_shared<Program::State>(ir(graph), options, tuning);
  return program;
} catch (const std::bad_alloc&) {
  fail_for_memory("compiling", ir(graph));
}

const cuda::Runner& Access::cuda_runner(const Program& program) {
  return state(program).cuda_runner();
}

Program compile(const Graph& graph, const Options& options) {
  return Access::compile(graph, options, {});
}

void Program::run(const std::vector<Input>& inputs, const std::vector<Output>& outputs,
                  const RunOptions& options) const try {
  const std::vector<Input> in = checked_inputs(state_->graph, inputs);
  const std::vector<Output> out = checked_outputs(state_->graph, outputs, in);
  std::optional<WeightCache> frozen;
  if (state_->options.freeze)
    frozen = options.weights != nullptr ? *options.weights : state_->own_weights(in);
  if (options.cuda) {
    return state_->cuda_runner().run(in, out, *options.cuda,
                                     frozen ? &Access::state(*frozen).cuda_store : nullptr);
  }
  State::Setting setting = state_->setting(in, out, options.threads);

  FrozenStore* const store = frozen ? &Access::state(*frozen).store : nullptr;
  if (state_->run_on_cpu(setting, in, out, store)) return;
  setting.guards_hold = false;
  state_->run_on_cpu(setting, in, out, store);
} catch (const std::bad_alloc&) {
  fail_for_memory("running", state_->graph);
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
  const auto setting = state.setting(inputs, outputs, threads);
  const auto& rewritten = state.rewritten(setting);
  std::string text = concat("kernels: ", state.kernels.name, " on ", setting.threads,
                            setting.threads == 1 ? " thread\n" : " threads\n");
  return text + rewrite::describe(rewritten) + rewritten.prelude.describe() +
         plan::describe(state.executable(setting)->plan());
}

void empty_cache() {
  release_idle_buffers();
  cuda::trim_pools();
}

}  // namespace tailfuse
