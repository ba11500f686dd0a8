#include "cpu/executable.h"

#include <utility>

#include "base/parallel.h"
#include "cpu/tile_runner.h"

namespace tailfuse::cpu {
namespace {

constexpr Index kHugeFloats = Index{8} << 20;

std::vector<float> padded_bias(Tensor bias, Index channels) {
  std::vector<float> padded(round_up(channels, kCell));
  for (Index c = 0; bias.data != nullptr && c < channels; ++c)
    padded[c] = bias.data[c * bias.strides->front()];
  return padded;
}

void merge_partials(const StageCall& call, int threads) {
  for (int s = 0; s < length(call.partials); ++s) {
    const auto& partials = call.partials[s];
    if (!partials) continue;
    const int last = call.stage.steps[s].operands.back();
    const auto& centre = call.partials[last];
    partials->merge(call.tensors[s], {centre ? &*centre : nullptr, call.tensors[last]}, threads);
  }
}

void run_tiles(const StageCall& call, int threads) {
  std::vector<std::unique_ptr<TileRunner>> runners(threads);
  const auto run = [&](Range tasks) {
    parallel_for(tasks.size(), threads, [&](Index task, int worker) {
      if (!runners[worker]) runners[worker] = std::make_unique<TileRunner>(call);
      runners[worker]->run(tasks.begin + task);
    });
  };
  if (call.stage.bands.empty()) run({0, call.stage.task_count()});
  for (const Range band : call.stage.bands) run(band);
  merge_partials(call, threads);
}

}  // namespace

Executable::Executable(plan::Plan plan, const Kernels& kernels)
    : plan_(std::move(plan)), kernels_(kernels) {
  for (const plan::Stage& stage : plan_.stages) tables_.emplace_back(stage);
}

Index Executable::guard_trips() const {
  Index trips = 0;
  for (const ContractionTables& tables : tables_) trips += tables.guard_trips;
  return trips;
}

void Executable::run(std::vector<float*> buffers, int threads, WeightStore* frozen) const {
  const Buffer memory = plan_.workspaces.empty() ? Buffer() : allocate(plan_.workspace_floats);
  for (const plan::Workspace& workspace : plan_.workspaces)
    buffers.push_back(memory.get() + workspace.offset);
  for (int s = 0; s < length(plan_.stages); ++s) run_stage(s, buffers, threads, frozen);
}

void Executable::run_stage(int s, const std::vector<float*>& buffers, int threads,
                           WeightStore* frozen) const {
  const ir::Graph& graph = plan_.graph;
  const plan::Stage& stage = plan_.stages[s];
  const auto tensor = [&](ir::Id id) {
    const plan::Placement& placement = plan_.placements[id];
    if (placement.buffer < 0) return Tensor{};
    return Tensor{buffers[placement.buffer] + placement.offset, &placement.strides,
                  element_count(graph[id].shape) >= kHugeFloats,
                  placement.channel_offsets.empty() ? nullptr : &placement.channel_offsets};
  };

  StageCall call{graph, stage, TileLayout(kernels_, stage),
                 HeadOperands(graph, stage.head, tensor)};
  call.tensors.reserve(stage.steps.size());
  call.partials.reserve(stage.steps.size());
  for (const plan::Step& step : stage.steps) {
    call.tensors.push_back(tensor(step.node));
    auto& partials = call.partials.emplace_back();
    if (step.open) partials.emplace(graph[step.node], step);
  }

  if (!stage.contraction) return run_tiles(call, threads);

  const ir::Node& node = graph[stage.steps[0].node];
  const int addend = stage.contraction->finish.addend;
  ContractionOperands operands{
      .input = call.head,
      .packer = WeightPacker(kernels_, graph, stage, tensor(node.operands[1])),
      .bias = padded_bias(node.operands.size() > 2 ? tensor(node.operands[2]) : Tensor{},
                          node.shape[stage.lane_axis]),
      .addend = addend < 0 ? Tensor{} : call.tensors[addend],
      .tables = tables_[s]};
  const bool is_param = graph[graph.view_root(node.operands[1])].op == ir::Op::param;
  PackedWeights for_this_call;
  pack_weights(stage, operands, threads, is_param ? frozen : nullptr, for_this_call);
  call.contraction = &operands;
  run_tiles(call, threads);
}

}  // namespace tailfuse::cpu
