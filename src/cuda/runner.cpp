#include "cuda/runner.h"

#include "cuda/driver/library.h"

namespace tailfuse::cuda {
namespace {

// Empty outputs need no work, and the rewritten graph does not have them.
std::vector<TypedInput> all_tensors(std::vector<TypedInput> inputs,
                                    const std::vector<TypedOutput>& outputs) {
  for (const TypedOutput& output : outputs) {
    if (element_count(output.shape) > 0)
      inputs.emplace_back(output.data, output.dtype, output.shape, output.strides);
  }
  return inputs;
}

std::vector<Shape> strides_of(const std::vector<TypedInput>& tensors) {
  std::vector<Shape> strides;
  strides.reserve(tensors.size());
  for (const auto& [data, dtype, shape, given] : tensors)
    strides.push_back(broadcast_strides(shape, given.empty() ? dense_strides(shape) : given));
  return strides;
}

std::vector<void*> addresses_of(const std::vector<TypedInput>& tensors) {
  std::vector<void*> addresses;
  addresses.reserve(tensors.size());
  for (const TypedInput& tensor : tensors)
    addresses.push_back(const_cast<void*>(tensor.data));  // No plan writes to a source.
  return addresses;
}

std::vector<int> misaligned_among(const std::vector<void*>& tensors) {
  std::vector<int> found;
  for (int i = 0; i < length(tensors); ++i) {
    if (reinterpret_cast<std::uintptr_t>(tensors[i]) % kPacketBytes != 0) found.push_back(i);
  }
  return found;
}

}  // namespace

bool Route::follow(std::vector<void*> tensors, const CudaOptions& options,
                   WeightStore* frozen) const {
  const Context current(device);
  if (current.id() != context || misaligned_among(tensors) != misaligned) return false;
  executable->run({current, options, std::move(tensors), frozen});
  return true;
}

Runner::Runner(const ir::Graph& graph, const std::map<std::string, bool>& rewrites,
               const Policy& policy)
    : graph_(graph), rewritten_(rewrite_for_gpu(graph, rewrites, policy)), policy_(policy) {
  constexpr const char* kVariable = "TAILFUSE_CUDA_CORE";
  if (const std::string limit = environment(kVariable); !limit.empty())
    policy_.core = std::min(policy_.core, core_named(limit, kVariable));
}

void Runner::run(const std::vector<TypedInput>& inputs, const std::vector<TypedOutput>& outputs,
                 const CudaOptions& options, WeightStore* frozen) const {
  const std::vector<TypedInput> tensors = all_tensors(inputs, outputs);
  if (tensors.size() == inputs.size()) return;
  const Context context(common_device(inputs, outputs));
  const Call call{context, options, addresses_of(tensors), frozen};

  const Key key{context.id(), strides_of(tensors), misaligned_among(call.tensors)};
  const std::shared_ptr<const Executable> chosen = executable(context, key, false);
  try {
    chosen->run(call);
  } catch (const KernelMismatch& mismatch) {
    if (!policy_.falls_back || !chosen->uses_tensor_cores()) throw;
    warn(options, concat(mismatch.what(), ". The slow generic kernels run in its place"));
    executable(context, key, true)->run(call);
  }
}

Route Runner::route(const std::vector<TypedInput>& inputs,
                    const std::vector<TypedOutput>& outputs) const {
  const std::vector<TypedInput> tensors = all_tensors(inputs, outputs);
  const int device = common_device(inputs, outputs);
  const Context context(device);
  const Key key{context.id(), strides_of(tensors), misaligned_among(addresses_of(tensors))};
  return {device, key.context, key.misaligned, executable(context, key, false)};
}

Blueprint Runner::blueprint(const std::vector<TypedInput>& inputs,
                            const std::vector<TypedOutput>& outputs, const Target& target) const {
  const std::vector<TypedInput> tensors = all_tensors(inputs, outputs);
  Policy policy = policy_;
  policy.misaligned = misaligned_among(addresses_of(tensors));
  return {rewritten_, strides_of(tensors), target, policy};
}

int Runner::common_device(const std::vector<TypedInput>& inputs,
                          const std::vector<TypedOutput>& outputs) const {
  int common = -1;
  const auto visit = [&](const char* role, const std::vector<Id>& ids, const auto& tensors) {
    for (int i = 0; i < length(tensors); ++i) {
      if (element_count(tensors[i].shape) == 0) continue;
      const int device = device_of(tensors[i].data);
      if (device < 0) fail(role, " ", graph_.name(ids[i]), " is not in CUDA memory");
      if (common >= 0 && device != common) {
        fail(role, " ", graph_.name(ids[i]), " is on GPU ", device,
             ", but the tensors before it are on GPU ", common);
      }
      common = device;
    }
  };
  visit("input", graph_.sources(), inputs);
  visit("output", graph_.outputs(), outputs);
  return common;
}

std::shared_ptr<const Executable> Runner::executable(const Context& context, const Key& key,
                                                     bool demote) const {
  constexpr std::size_t kMostExecutables = 16;
  const std::scoped_lock lock(mutex_);
  const auto found =
      std::ranges::find_if(executables_, [&](const auto& entry) { return entry.first == key; });
  if (found != executables_.end() && !demote) {
    executables_.splice(executables_.begin(), executables_, found);
    return found->second;
  }
  Policy policy = policy_;
  policy.misaligned = key.misaligned;
  if (demote) policy.core = Core::generic;
  auto made = std::make_shared<const Executable>(
      context, Blueprint(rewritten_, key.strides, context.target(), policy), policy);
  if (found != executables_.end()) executables_.erase(found);
  executables_.emplace_front(key, made);
  if (executables_.size() > kMostExecutables) executables_.pop_back();
  return made;
}

}  // namespace tailfuse::cuda
