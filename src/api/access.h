// The way from the public classes to what they wrap.
#pragma once

#include <functional>

#include "api/cuda_tooling.h"
#include "plan/plan.h"
#include "tailfuse/program.h"

namespace tailfuse {

namespace cpu {
struct Kernels;
struct Report;
}  // namespace cpu

namespace cuda {
class Runner;
struct WeightStore;
}  // namespace cuda

// Lets tests run a program on any kernels and plans, and see how each plan fared.
struct CpuTuning {
  const cpu::Kernels* kernels = nullptr;  // By default the best.
  std::function<plan::Plan(const ir::Graph&, const std::vector<Shape>&, const plan::Machine&,
                           const plan::Policy&)>
      planner = plan::make_plan;
  std::function<void(const plan::Plan&, const cpu::Report&)> observer{};
};

struct Access {
  static ir::Graph& ir(const Graph& graph) { return *graph.graph_; }
  static auto& state(const WeightCache& cache) { return *cache.state_; }
  static const auto& state(const Program& program) { return *program.state_; }
  static Program compile(const Graph& graph, const Options& options,
                         const tooling::CudaTuning& tuning, const CpuTuning& cpu_tuning = {});
  static const cuda::Runner& cuda_runner(const Program& program);
  static cuda::WeightStore& cuda_store(WeightCache& weights);
};

}  // namespace tailfuse
