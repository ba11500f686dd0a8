#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tailfuse/graph.h"
#include "tailfuse/profile.h"

namespace tailfuse {

// The packed weights of one model under `freeze`. Programs for different input shapes may share
// one. Entries are keyed by address, so it must not outlive the weights it has seen.
class WeightCache {
 public:
  WeightCache();

 private:
  friend struct Access;
  struct State;
  std::shared_ptr<State> state_;
};

// For a run on tensors in the memory of one GPU. See docs/cuda.md.
struct CudaOptions {
  void* stream = nullptr;  // A CUstream or cudaStream_t. The run is only enqueued there.
  // Memory for use on that stream, aligned to 16 bytes. It is released as soon as the work is
  // enqueued, so its reuse must be ordered on the stream. By default it comes from tailfuse's pool.
  std::function<std::shared_ptr<void>(std::size_t bytes)> allocate{};
  std::function<void(const std::string& message)> warn{};  // By default to stderr.
};

struct RunOptions {
  int threads = 0;  // 0: OpenMP's default. Results do not depend on it.
  // Where a frozen program keeps packed weights. Without one it keeps the latest set itself.
  WeightCache* weights = nullptr;
  std::optional<CudaOptions> cuda{};  // Without it the tensors are in host memory.
};

// A compiled graph. Copies are cheap, and any number of threads may run one at once.
class Program {
 public:
  // Tensors come in the graph's order, with any strides. An output may not overlap another tensor.
  // The inputs' shapes give the sizes of any dimensions.
  void run(const std::vector<Input>& inputs, const std::vector<Output>& outputs,
           const RunOptions& options = {}) const;

  // The same on the CPU, timing each stage. A first call also plans, and packs frozen weights.
  Profile profile(const std::vector<Input>& inputs, const std::vector<Output>& outputs,
                  const RunOptions& options = {}) const;

  // The two above, for a graph whose inputs or outputs are not all float32.
  void run_typed(const std::vector<TypedInput>& inputs, const std::vector<TypedOutput>& outputs,
                 const RunOptions& options = {}) const;
  Profile profile_typed(const std::vector<TypedInput>& inputs,
                        const std::vector<TypedOutput>& outputs,
                        const RunOptions& options = {}) const;

  // For inputs of these shapes. It throws if the graph does not take them.
  std::vector<Shape> output_shapes(const std::vector<Shape>& inputs) const;

  // Rewrites, stages, tiles, FLOPs and bytes for row-major tensors, as text for people. Any
  // dimensions have their example sizes.
  std::string explain() const;

 private:
  friend struct Access;
  struct State;
  Program() = default;
  std::shared_ptr<const State> state_;
};

Program compile(const Graph& graph, const Options& options = {});

// Returns the idle buffers of the memory pools to the system.
void empty_cache();

}  // namespace tailfuse
