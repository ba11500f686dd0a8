#include "cuda/variant.h"

#include "cuda/codegen/sources.h"

namespace tailfuse::cuda {

Variant::Variant(const ir::Graph& graph, const std::vector<Shape>& strides, const Target& target,
                 const Policy& policy)
    : schedule(make_schedule(graph, strides, target, policy)) {
  constexpr Index kFloatBytes = sizeof(float);
  const plan::Plan& plan = schedule.plan;
  std::vector<plan::Workspace> rooms = plan.workspaces;  // And then the scratch memory.
  std::vector<std::vector<int>> room_of;                 // For each stage and slot.
  for (int s = 0; s < length(schedule.stages); ++s) {
    const auto& [tiling, rows] = schedule.kernels[s];
    const Module& module =
        modules.emplace_back(tiling ? tile_module(plan, *tiling, policy)
                             : rows ? row_module(plan, *rows, policy)
                                    : generic_module(plan, schedule.stages[s], policy));
    const Node& first = plan.graph[schedule.stages[s].seed];
    frozen.push_back(tiling && has_frozen_weights(plan, first, policy));

    std::vector<int>& own = room_of.emplace_back();
    for (const Binding& slot : module.slots) {
      const bool is_scratch =
          slot.scratch_bytes > 0 && (length(own) != kPackedWeights || !frozen[s]);
      own.push_back(is_scratch ? length(rooms) : slot.buffer - plan.first_workspace);
      if (is_scratch) rooms.push_back({ceil_div(slot.scratch_bytes, kFloatBytes), s, s});
    }
  }
  workspace_bytes = plan::lay_out(rooms) * kFloatBytes;
  for (int s = 0; s < length(modules); ++s) {
    std::vector<Index>& own = offsets.emplace_back();
    for (const int room : room_of[s]) {
      const Index within = modules[s].slots[own.size()].offset;
      own.push_back(room < 0 ? kNowhere : rooms[room].offset * kFloatBytes + within);
    }
  }
}

}  // namespace tailfuse::cuda
