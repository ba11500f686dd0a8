#include "cpu/stopwatch.h"

#include <set>

#include "cpu/routine/gradient/weight_plan.h"

namespace tailfuse::cpu {
namespace {

// A broadcast repeats floats, and a strided 1x1 convolution skips some.
double bytes_in_memory(const Schedule& plan, Id id, const std::vector<Sliding>& read_by = {}) {
  double floats = 1;
  for (int axis = 0; axis < plan.graph[id].rank(); ++axis) {
    Index extent = plan.graph[id].shape[axis];
    if (!read_by.empty() && read_by[axis].stride > read_by[axis].kernel)
      extent = std::min(extent, read_by[axis].output * read_by[axis].kernel);
    floats *= plan.placements[id].strides[axis] == 0 ? 1 : real(extent);
  }
  return floats * real(about(plan.graph[id].dtype).bytes);
}

StageProfile summarise(const Schedule& plan, const Stage& stage) {
  const ir::Graph& graph = plan.graph;
  StageProfile entry{.shape = Shape(stage.domain)};
  std::vector<Id> nodes =
      stage.contraction || stage.is_routine() ? stage.intake.nodes : std::vector<Id>{};
  if (stage.intake.source >= 0 && !stage.is_routine()) {
    const bool is_plain = stage.contraction && stage.intake.nodes.empty();
    entry.bytes = bytes_in_memory(plan, stage.intake.source,
                                  is_plain ? stage.steps[0].sliding : std::vector<Sliding>{});
  }
  for (const Step& step : stage.steps) {
    if (computes(step)) nodes.push_back(step.node);
    if (step.stored || step.action == Action::load) entry.bytes += bytes_in_memory(plan, step.node);
  }
  if (stage.contraction) {
    const Node& product = graph[stage.steps[0].node];
    entry.algorithm = stage.method().describe(stage);
    entry.flops = ir::flops(graph, product);
    entry.bytes += bytes_in_memory(plan, product.operands[1]);
  }
  if (const Node& last = graph[stage.steps.back().node]; last.op == Op::attend) {
    entry.algorithm = describe_attention(last);
    entry.flops = ir::flops(graph, last);
  } else if (last.op == Op::weight_gradient) {
    entry.algorithm = gradient::WeightPlan(plan, last).describe();
    entry.flops = ir::flops(graph, last);
  } else if (ir::first_indices(last.op) == 1) {  // It reads only what it picks.
    entry.bytes +=
        bytes_in_memory(plan, stage.steps.back().node) - bytes_in_memory(plan, last.operands[0]);
  }
  std::vector<std::string_view> ops;
  std::set<Id> origins;
  for (const Id id : nodes) {
    ops.emplace_back(ir::info(graph[id].op).name);
    if (graph[id].origin >= 0) origins.insert(graph[id].origin);
  }
  entry.ops = join(ops);
  for (const Id origin : origins) entry.values.push_back({origin});
  return entry;
}

}  // namespace

void Stopwatch::Lane::note(const Schedule& plan, int index, const Stage& stage, double start,
                           double seconds) const {
  if (watch == nullptr) return;
  StageProfile entry = summarise(plan, stage);
  entry.stage = first_stage + index + 1;
  entry.thread = thread;
  entry.start = start;
  entry.seconds = seconds;
  const std::scoped_lock lock(watch->mutex_);
  watch->stages_.push_back(std::move(entry));
}

Profile Stopwatch::finish(int threads) && {
  return {.stages = std::move(stages_), .seconds = now(), .threads = threads};
}

}  // namespace tailfuse::cpu
