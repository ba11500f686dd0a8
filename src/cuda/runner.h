// A graph on CUDA tensors. It plans and compiles for each context and set of strides that it meets.
#pragma once

#include <list>

#include "cuda/executable.h"

namespace tailfuse::cuda {

// The way that a call went. Another with the same shapes, strides and device may take it unchecked.
struct Route {
  // False, having done nothing, if the context or the tensors' alignment is another.
  bool follow(std::vector<void*> tensors, const CudaOptions& options, WeightStore* frozen) const;

  int device = 0;
  unsigned long long context = 0;
  std::vector<int> misaligned;
  std::shared_ptr<const Executable> executable;
};

class Runner {
 public:
  // $TAILFUSE_CUDA_CORE, if set, lowers the policy's core.
  Runner(const ir::Graph& graph, const std::map<std::string, bool>& rewrites, const Policy& policy);

  // The tensors fit the graph, and have explicit strides.
  void run(const std::vector<TypedInput>& inputs, const std::vector<TypedOutput>& outputs,
           const CudaOptions& options, WeightStore* frozen) const;

  // For a call that has run, and none of whose tensors is empty.
  Route route(const std::vector<TypedInput>& inputs, const std::vector<TypedOutput>& outputs) const;

  // What would run on such a GPU. The tensors are not read, and they may omit strides.
  Blueprint blueprint(const std::vector<TypedInput>& inputs,
                      const std::vector<TypedOutput>& outputs, const Target& target) const;
  const std::vector<rewrite::Result>& rewritten() const { return rewritten_; }

 private:
  struct Key {
    unsigned long long context = 0;
    std::vector<Shape> strides;
    std::vector<int> misaligned;  // See Policy.

    bool operator==(const Key&) const = default;
  };

  int common_device(const std::vector<TypedInput>& inputs,
                    const std::vector<TypedOutput>& outputs) const;
  std::shared_ptr<const Executable> executable(const Context& context, const Key& key,
                                               bool demote) const;

  const ir::Graph& graph_;
  std::vector<rewrite::Result> rewritten_;
  Policy policy_;
  mutable std::mutex mutex_;
  // Latest first.
  mutable std::list<std::pair<Key, std::shared_ptr<const Executable>>> executables_;
};

}  // namespace tailfuse::cuda
