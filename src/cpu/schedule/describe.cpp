#include <iomanip>

#include "cpu/kernels/bfloat16_unit.h"
#include "cpu/routine/gradient/weight_plan.h"
#include "cpu/schedule/schedule.h"
#include "ir/text_form.h"

namespace tailfuse::cpu {
namespace {

std::string megabytes(Index floats) {
  return concat(std::fixed, std::setprecision(2), static_cast<double>(floats) * sizeof(float) / 1e6,
                " MB");
}

std::string describe_destination(const Schedule& plan, const Relay* relay, const Step& step) {
  if (relay != nullptr && relay->tray_of(step.node) >= 0) return "carried in the cache";
  const int buffer = plan.placements[step.node].buffer;
  return concat(step.open ? "merged across tiles, " : "", "stored to ",
                buffer < plan.first_workspace
                    ? concat("output ", buffer - length(plan.graph.sources()))
                    : "a workspace");
}

std::string describe_work(const ir::Graph& graph, const Stage& stage) {
  if (stage.is_routine())
    return concat("a routine for ", graph[stage.steps.back().node].dtype, " ", stage.domain);
  return concat(element_count(stage.tile_counts), " tiles of ", stage.tile, " over ", stage.domain,
                ", lanes along axis ", stage.lane_axis);
}

}  // namespace

std::string describe_attention(const Node& node) {
  std::vector<std::string_view> ops;
  ops.reserve(node.scoring.maps.size());
  for (const ir::Scoring::Map& map : node.scoring.maps) ops.push_back(ir::info(map.op).name);
  return concat("fused attention",
                ops.empty() ? "" : concat(", with ", join(ops), " for the scores"));
}

std::string describe(const Schedule& plan, int stages_before) {
  const ir::Graph& graph = plan.graph;
  std::string text;
  double flops = 0;
  for (int s = 0; s < length(plan.stages); ++s) {
    const Stage& stage = plan.stages[s];
    const Relay* const relay = plan.relay_of(s);
    text += concat("stage ", stages_before + s + 1, ": ", describe_work(graph, stage),
                   relay != nullptr
                       ? concat(", in the relay of stages ", stages_before + relay->first + 1,
                                " to ", stages_before + relay->last + 1)
                       : "",
                   stage.bands.empty()
                       ? ""
                       : concat(", in ", stage.bands.size(), " bands that overwrite the input"),
                   "\n");
    for (const Id id : stage.intake.nodes) {
      if (stage.contraction || stage.is_routine())
        text += concat(
            "  ", graph.name(id), " = ", ir::print_definition(graph, id),
            stage.contraction && stage.method().applies_gate && !stage.layer().in_place.empty()
                ? "  # by the method\n"
                : "  # while loading\n");
    }
    for (const Step& step : stage.steps) {
      const Node& node = graph[step.node];
      if (step.action == Action::constant ||
          (step.action == Action::load && node.kind() != Kind::view))
        continue;
      std::vector<std::string> remarks;
      if (step.action == Action::contract) remarks.push_back(stage.method().describe(stage));
      if (node.op == Op::attend) remarks.push_back(describe_attention(node));
      if (node.op == Op::attend && plan.unit_for(node) != nullptr)
        remarks.push_back(concat("scores by ", plan.unit_for(node)->name));
      if (node.op == Op::attend && plan.pairs_attention(step.node)) remarks.emplace_back("paired");
      if (node.op == Op::weight_gradient)
        remarks.push_back(gradient::WeightPlan(plan, node).describe());
      if (step.absorbed) remarks.emplace_back("in registers");
      if (step.stored) remarks.push_back(describe_destination(plan, relay, step));
      text += concat("  ", graph.name(step.node), " = ", ir::print_definition(graph, step.node),
                     remarks.empty() ? "" : "  # ", join(remarks, "; "), "\n");
      flops += ir::flops(graph, node);
    }
  }
  const auto floats_of = [&](const std::vector<Id>& ids) {
    Index floats = 0;
    for (const Id id : ids) floats += floats_for(element_count(graph[id].shape), graph[id].dtype);
    return floats;
  };
  return concat(text, std::setprecision(4), flops / 1e9, " GFLOP; inputs ",
                megabytes(floats_of(graph.sources())), ", outputs ",
                megabytes(floats_of(graph.outputs())), ", intermediates ",
                megabytes(plan.workspace_floats), "\n");
}

}  // namespace tailfuse::cpu
