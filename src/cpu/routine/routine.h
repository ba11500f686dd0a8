// The ops that tiles cannot compute. Each works on whole tensors in memory, with any strides.
#pragma once

#include "cpu/stage_run.h"

namespace tailfuse::cpu {

inline constexpr Index kElementsPerTask = 1 << 14;

// One op of a plan, and the tensors of the call that is running.
struct Job {
  const ir::Graph& graph;
  const Node& node;
  Id id;
  const Kernels& kernels;
  CallResources& resources;
  const Bfloat16Unit* unit;  // For its first product, or null.
  const Schedule& plan;
  const Stage& stage;

  const Node& operand(int i) const { return graph[node.operands[i]]; }
  const Shape& strides(int i) const { return *resources.tensors[node.operands[i]].strides; }
  const Shape& result_strides() const { return *resources.tensors[id].strides; }
  // With the axes of `shape`, and 0 along those that the operand lacks or has once.
  Axes broadcast_strides(int i, const Shape& shape) const;

  Address address(int i) const { return resources.tensors[node.operands[i]].data; }
  template <class T = void>
  const T* data(int i) const {
    return static_cast<const T*>(resources.tensors[node.operands[i]].data.at);
  }
  template <class T = void>
  T* result() const {
    return static_cast<T*>(resources.tensors[id].data.at);
  }

  // For a fault in the data.
  template <class... Parts>
  [[noreturn]] void reject(const Parts&... parts) const {
    fail(node.name, node.name.empty() ? "" : ": ", ir::info(node.op).name, ": ", parts...);
  }
};

// It serves one call after another, with tensors that lie alike.
class Routine {
 public:
  explicit Routine(const Job& job) : job_(job) {}
  virtual ~Routine() = default;
  virtual void run() = 0;

 protected:
  Job job_;
};

std::unique_ptr<Routine> make_routine(const Job& job);

// Each has a file of its own.
std::unique_ptr<Routine> make_cast(const Job& job);  // Of the first operand to the result's type.
std::unique_ptr<Routine> make_typed_map(const Job& job);
std::unique_ptr<Routine> make_indexing(const Job& job);
std::unique_ptr<Routine> make_along_axis(const Job& job);
std::unique_ptr<Routine> make_interpolation(const Job& job);
std::unique_ptr<Routine> make_attention(const Job& job);
std::unique_ptr<Routine> make_weight_gradient(const Job& job);
std::unique_ptr<Routine> make_max_pool_gradient(const Job& job);

}  // namespace tailfuse::cpu
