#include "cuda/executable.h"

#include <cstdio>
#include <span>

#include "cuda/check.h"
#include "cuda/schedule/storage.h"

namespace tailfuse::cuda {

class Executable::Run {
 public:
  Run(const Executable& owner, const Call& call)
      : blueprint_(owner.blueprint_),
        policy_(owner.policy_),
        loaded_(owner.loaded_),
        call_(call),
        stream_(call.options.stream),
        workspace_(allocate(blueprint_.workspace_bytes, false)) {
    if (blueprint_.complaints.empty() || is_capturing(stream_)) return;
    rejections_.resize(blueprint_.complaints.size());
    upload(in_workspace(blueprint_.rejections_offset), rejections_.data(), rejection_bytes(),
           stream_);
  }

  // If the kernels may reject data, it waits for those that were launched.
  void throw_if_rejected() {
    if (rejections_.empty()) return;
    download(rejections_.data(), in_workspace(blueprint_.rejections_offset), rejection_bytes(),
             stream_);
    for (int i = 0; i < length(rejections_); ++i) {
      const auto& [before, after] = blueprint_.complaints[i];
      require(rejections_[i].is_set == 0, before, rejections_[i].value, after);
    }
  }

  // Runs every variant with its gate open. A stage is held to its own inputs, so it does not matter
  // whether the variant's guards hold.
  void check() {
    for_each_stage([&](const Variant& variant, int s, LoadedModule& loaded, int /*gate*/) {
      if (loaded.trusted) return launch_stage(variant, s, loaded, nullptr);
      const plan::Plan& plan = variant.schedule.plan;
      const std::vector<void*> all = buffers(variant, s);
      StageCheck check(plan, variant.schedule.stages[s], policy_, all, stream_);
      launch_stage(variant, s, loaded, nullptr);
      throw_if_rejected();
      for (const std::string& name : check.verify()) {
        warn(call_.options, concat("the CUDA kernel that makes ", name,
                                   " is unchecked: the reference would take too long"));
      }
      loaded.trusted = true;
    });
  }

  void launch() {
    const std::optional<Module>& guard = blueprint_.guard;
    int* const gates =
        guard ? reinterpret_cast<int*>(in_workspace(blueprint_.gates_offset)) : nullptr;
    for_each_stage([&](const Variant& variant, int s, const LoadedModule& loaded, int gate) {
      // The test of the inputs precedes the first variant, and that of its probe the second.
      if (guard && s == 0 && gate < length(guard->launches)) {
        Arguments arguments = tensor_arguments(*guard);
        arguments.slots[kScratchSlots] = gates;
        arguments.gate = gate == 0 ? nullptr : gates;
        loaded_.back()->launch(gate, guard->launches[gate], arguments, stream_);
      }
      launch_stage(variant, s, loaded, guard ? gates + gate : nullptr);
    });
  }

 private:
  template <class Visit>
  void for_each_stage(Visit visit) {
    int number = 0;
    for (int v = 0; v < length(blueprint_.variants); ++v) {
      const Variant& variant = blueprint_.variants[v];
      for (int s = 0; s < length(variant.modules); ++s) visit(variant, s, *loaded_[number++], v);
    }
  }

  std::shared_ptr<void> allocate(Index bytes, bool lasting) const {
    if (bytes == 0) return nullptr;
    if (!call_.options.allocate)
      return lasting ? call_.context.allocate_lasting(bytes)
                     : call_.context.allocate(bytes, stream_);
    std::shared_ptr<void> memory = call_.options.allocate(bytes);
    if (!memory) throw OutOfMemory(concat("out of GPU memory: ", bytes, " bytes are needed"));
    require(reinterpret_cast<std::uintptr_t>(memory.get()) % kPacketBytes == 0,
            "the allocator returned memory that is not aligned to 16 bytes");
    return memory;
  }

  static char* past(void* data, Index bytes) { return static_cast<char*>(data) + bytes; }
  char* in_workspace(Index offset) const { return past(workspace_.get(), offset); }
  Index rejection_bytes() const { return length(rejections_) * Index{sizeof(Rejection)}; }

  Arguments tensor_arguments(const Module& module) const {
    Arguments arguments{};
    for (int i = 0; i < length(module.slots); ++i) {
      const int buffer = module.slots[i].buffer;
      if (buffer >= 0 && buffer < length(call_.tensors))
        arguments.slots[i] = past(call_.tensors[buffer], module.slots[i].offset);
    }
    return arguments;
  }

  Arguments stage_arguments(const Variant& variant, int s) const {
    Arguments arguments = tensor_arguments(variant.modules[s]);
    for (int i = 0; i < length(variant.offsets[s]); ++i) {
      const Index offset = variant.offsets[s][i];
      if (offset != Variant::kNowhere) arguments.slots[i] = in_workspace(offset);
    }
    if (const int slot = variant.modules[s].rejections_slot; slot >= 0 && !rejections_.empty()) {
      arguments.slots[slot] = in_workspace(
          blueprint_.rejections_offset + blueprint_.first_complaints[s] * Index{sizeof(Rejection)});
    }
    return arguments;
  }

  // Those of the plan's buffers that the stage uses.
  std::vector<void*> buffers(const Variant& variant, int s) const {
    const plan::Plan& plan = variant.schedule.plan;
    std::vector<void*> all(plan.first_workspace + plan.workspaces.size());
    const Arguments arguments = stage_arguments(variant, s);
    for (int i = 0; i < length(variant.modules[s].slots); ++i) {
      const Binding& slot = variant.modules[s].slots[i];
      if (slot.buffer >= 0) all[slot.buffer] = past(arguments.slots[i], -slot.offset);
    }
    return all;
  }

  void launch_stage(const Variant& variant, int s, const LoadedModule& loaded, const int* gate) {
    const Module& module = variant.modules[s];
    Arguments arguments = stage_arguments(variant, s);
    const auto launch_those = [&](bool packs_weights) {
      for (int i = 0; i < length(module.launches); ++i) {
        if (module.launches[i].packs_weights == packs_weights)
          loaded.launch(i, module.launches[i], arguments, stream_);
      }
    };
    if (!variant.frozen[s]) {
      arguments.gate = gate;
      launch_those(true);
      return launch_those(false);
    }

    require(call_.frozen != nullptr, "a frozen program needs a cache for its weights");
    const plan::Plan& plan = variant.schedule.plan;
    const Id id = plan.graph[variant.schedule.stages[s].seed].operands[1];
    const plan::Placement& weights = plan.placements[id];
    const WeightStore::Key key{
        advanced(call_.tensors[weights.buffer], weights.offset, stored_type(plan, id)),
        module.packing};
    std::shared_ptr<void> packed;
    const std::scoped_lock lock(call_.frozen->mutex);
    if (const auto found = call_.frozen->packed.find(key); found != call_.frozen->packed.end()) {
      arguments.slots[kPackedWeights] = found->second.get();
    } else {
      // What a capture records has not run yet, so then the packed copy serves this call only.
      const bool lasting = !is_capturing(stream_);
      packed = allocate(module.slots[kPackedWeights].scratch_bytes, lasting);
      arguments.slots[kPackedWeights] = packed.get();
      launch_those(true);
      if (lasting) {
        driver().synchronize(stream_);  // Other streams may use it next.
        call_.frozen->packed[key] = packed;
      }
    }
    arguments.gate = gate;
    launch_those(false);
  }

  const Blueprint& blueprint_;
  const Policy& policy_;
  std::span<LoadedModule* const> loaded_;
  const Call& call_;
  Handle stream_;
  std::shared_ptr<void> workspace_;
  std::vector<Rejection> rejections_;  // None during a capture, where the kernels trap instead.
};

Executable::Executable(const Context& context, Blueprint blueprint, const Policy& policy)
    : blueprint_(std::move(blueprint)),
      policy_(policy),
      loaded_(LoadedModule::get(context, blueprint_.modules())) {}

void Executable::run(const Call& call) const {
  const auto stages = std::span(loaded_).first(loaded_.size() - (blueprint_.guard ? 1 : 0));
  const bool trusted =
      std::ranges::all_of(stages, [](const LoadedModule* each) { return each->trusted.load(); });
  require(trusted || !is_capturing(call.options.stream),
          "a CUDA graph cannot capture a kernel's first use, which is checked against the "
          "reference: make one call before the capture");
  Run run(*this, call);
  if (!trusted) run.check();
  if (trusted || blueprint_.guard) run.launch();
  run.throw_if_rejected();
}

bool Executable::uses_tensor_cores() const {
  return std::ranges::any_of(blueprint_.variants, [](const Variant& variant) {
    return std::ranges::any_of(variant.schedule.kernels,
                               [](const Kernel& kernel) { return kernel.tiling.has_value(); });
  });
}

void warn(const CudaOptions& options, const std::string& message) {
  if (options.warn) return options.warn(message);
  std::fprintf(stderr, "tailfuse: warning: %s\n", message.c_str());
}

}  // namespace tailfuse::cuda
