#include "cuda/blueprint.h"

#include "cuda/codegen/sources.h"

namespace tailfuse::cuda {

std::vector<rewrite::Result> rewrite_for_gpu(const ir::Graph& graph,
                                             const std::map<std::string, bool>& forced,
                                             const Policy& policy) {
  // A tail adds up its shifts by itself, and this would be a launch.
  std::map<std::string, bool> unguarded = forced;
  unguarded.emplace("fold_bias", false);
  const rewrite::Target target{.rounds_operands = policy.rounding != Rounding::none,
                               .least_precision = policy.least_precision};
  std::vector<rewrite::Result> results = {rewrite::run(graph, unguarded, false, target)};
  for (Id id = 0; id < graph.size(); ++id) {
    // A variant whose probe then fails could reject values that only it has made.
    if (may_reject(graph, graph[id])) return results;
  }
  // On registers these save an instruction for each value, which is less than a guard costs.
  std::map<std::string, bool> worthwhile = forced;
  worthwhile.insert(
      {{"drop_norm_addend", false}, {"hoist_avg_pool", false}, {"fold_scale", false}});
  rewrite::Result guarded = rewrite::run(graph, worthwhile, true, target);
  if ((guarded.probed || !guarded.guards.empty()) &&
      length(guarded.guards) < kMostSlots - kScratchSlots)
    results.insert(results.begin(), std::move(guarded));
  return results;
}

Blueprint::Blueprint(const std::vector<rewrite::Result>& rewritten,
                     const std::vector<Shape>& strides, const Target& target,
                     const Policy& policy) {
  require(target.capability >= 80, "the GPU has compute capability ", target.capability / 10, ".",
          target.capability % 10, ", but tailfuse needs 8.0 or later");
  for (const rewrite::Result& each : rewritten) {
    std::vector<Shape> own = strides;
    if (each.probed) own.push_back({0});
    variants.emplace_back(each.graph, own, target, policy);
    workspace_bytes = std::max(workspace_bytes, variants.back().workspace_bytes);
  }
  for (const Module& module : variants.back().modules) {
    first_complaints.push_back(length(complaints));
    std::ranges::copy(module.complaints, std::back_inserter(complaints));
  }
  if (!complaints.empty()) {
    rejections_offset = round_up(workspace_bytes, kPacketBytes);
    workspace_bytes = rejections_offset + length(complaints) * Index{sizeof(Rejection)};
  }
  if (variants.size() == 1) return;
  Variant& guarded = variants[0];
  guard = guard_module(guarded.schedule.plan, rewritten[0], policy);
  gates_offset = round_up(workspace_bytes, kPacketBytes);
  workspace_bytes = gates_offset + kGateBytes;
  for (int s = 0; rewritten[0].probed && s < length(guarded.modules); ++s) {
    for (int i = 0; i < length(guarded.offsets[s]); ++i) {
      if (guarded.modules[s].slots[i].buffer == length(strides))
        guarded.offsets[s][i] = gates_offset + kProbeOffset;
    }
  }
}

std::vector<const Module*> Blueprint::modules() const {
  std::vector<const Module*> all;
  for (const Variant& variant : variants) {
    for (const Module& module : variant.modules) all.push_back(&module);
  }
  if (guard) all.push_back(&*guard);
  return all;
}

}  // namespace tailfuse::cuda
