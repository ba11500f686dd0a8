#include "cuda/variant.h"

#include <map>

#include "cuda/generic_source.h"
#include "cuda/tile_source.h"

namespace tailfuse::cuda {
namespace {

// Gives each block the lowest gap that it fits. Stages must come in order.
class Arena {
 public:
  Index take(Index bytes, int stage, int last_stage) {
    constexpr Index kAlignment = 256;
    std::erase_if(blocks_, [&](const auto& block) { return block.second.last_stage < stage; });
    Index offset = 0;
    for (const auto& [begin, block] : blocks_) {
      if (offset + bytes <= begin) break;
      offset = block.end;
    }
    blocks_[offset] = {round_up(offset + bytes, kAlignment), last_stage};
    size_ = std::max(size_, offset + bytes);
    return offset;
  }

  Index size() const { return size_; }

 private:
  struct Block {
    Index end = 0;
    int last_stage = 0;
  };

  std::map<Index, Block> blocks_;
  Index size_ = 0;
};

}  // namespace

Variant::Variant(const ir::Graph& graph, const std::vector<Shape>& strides, const Target& target,
                 const Settings& settings)
    : schedule(make_schedule(graph, strides, target, settings)) {
  const plan::Plan& plan = schedule.plan;
  Arena arena;
  std::map<int, Index> placed;
  for (int s = 0; s < length(plan.stages); ++s) {
    const std::optional<Tiling>& tiling = schedule.tilings[s];
    const Module& module = modules.emplace_back(
        tiling ? tile_module(plan, *tiling) : generic_module(plan, plan.stages[s], settings));
    const ir::Node& first = plan.graph[head(plan.stages[s])];
    frozen.push_back(tiling && settings.freeze &&
                     plan.graph[plan.graph.view_root(first.operands[1])].op == ir::Op::param);

    std::vector<Index>& own = offsets.emplace_back(module.slots.size(), kNowhere);
    for (int i = 0; i < length(own); ++i) {
      const auto [buffer, scratch_bytes] = module.slots[i];
      if (buffer >= plan.first_workspace()) {
        const plan::Workspace& workspace = plan.workspaces[buffer - plan.first_workspace()];
        if (!placed.contains(buffer)) {
          placed[buffer] =
              arena.take(workspace.floats * Index{sizeof(float)}, s, workspace.last_stage);
        }
        own[i] = placed[buffer];
      } else if (scratch_bytes > 0 && (i != kPackedWeights || !frozen[s])) {
        own[i] = arena.take(scratch_bytes, s, s);
      }
    }
  }
  workspace_bytes = arena.size();
}

}  // namespace tailfuse::cuda
