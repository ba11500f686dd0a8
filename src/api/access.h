// The way from the public classes to what they wrap.
#pragma once

#include "api/cuda_tooling.h"
#include "ir/binder.h"
#include "tailfuse/program.h"

namespace tailfuse {

namespace cpu {
struct Tuning;
}  // namespace cpu

namespace cuda {
class Runner;
struct WeightStore;
}  // namespace cuda

struct Access {
  static ir::Graph& ir(const Graph& graph) { return *graph.graph_; }
  static const ir::Graph& ir(const Program& program);  // At its example sizes.
  static const ir::Ends& ends(const Program& program);
  static auto& state(const WeightCache& cache) { return *cache.state_; }
  static const auto& state(const Program& program) { return *program.state_; }
  static Program compile(const Graph& graph, const Options& options,
                         const tooling::CudaTuning& tuning, const cpu::Tuning& cpu_tuning);
  static Program at(const Program& program, const Shape& sizes);
  static const cuda::Runner& cuda_runner(const Program& program);
  static cuda::WeightStore& cuda_store(WeightCache& weights);
};

}  // namespace tailfuse
