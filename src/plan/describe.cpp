#include <iomanip>

#include "ir/text_form.h"
#include "plan/plan.h"

namespace tailfuse::plan {
namespace {

std::string megabytes(Index floats) {
  return concat(std::fixed, std::setprecision(2), static_cast<double>(floats) * sizeof(float) / 1e6,
                " MB");
}

std::string describe_algorithm(const Step& step, const Contraction& contraction) {
  Index phases = 1;
  for (const Sliding& axis : step.sliding) phases *= std::min(axis.tap_step(), axis.output);
  return concat("direct", phases > 1 ? concat(" in ", phases, " phases") : "", ", ",
                contraction.depth_block, " input channels at a time");
}

std::string describe_destination(const Plan& plan, const Step& step) {
  const int buffer = plan.placements[step.node].buffer;
  return concat(step.open ? "merged across tiles, " : "", "stored to ",
                buffer < plan.first_workspace()
                    ? concat("output ", buffer - length(plan.graph.sources()))
                    : "a workspace");
}

}  // namespace

std::string describe(const Plan& plan) {
  const ir::Graph& graph = plan.graph;
  std::string text;
  double flops = 0;
  for (int s = 0; s < length(plan.stages); ++s) {
    const Stage& stage = plan.stages[s];
    text +=
        concat("stage ", s + 1, ": ", element_count(stage.tile_counts), " tiles of ", stage.tile,
               " over ", stage.domain, ", lanes along axis ", stage.lane_axis, "\n");
    for (const Step& step : stage.steps) {
      const ir::Node& node = graph[step.node];
      if (step.action == Action::constant ||
          (step.action == Action::load && node.kind() != ir::Kind::view))
        continue;
      std::vector<std::string> remarks;
      if (step.action == Action::contract)
        remarks.push_back(describe_algorithm(step, stage.contraction.value()));
      if (step.stored) remarks.push_back(describe_destination(plan, step));
      text += concat("  ", graph.name(step.node), " = ", ir::print_definition(graph, step.node),
                     remarks.empty() ? "" : "  # ", join(remarks, "; "), "\n");
      flops += ir::flops(graph, node);
    }
  }
  const auto floats_of = [&](const std::vector<ir::Id>& ids) {
    Index floats = 0;
    for (const ir::Id id : ids) floats += element_count(graph[id].shape);
    return floats;
  };
  Index workspace = 0;
  for (const Workspace& each : plan.workspaces) workspace += each.floats;
  return concat(text, std::setprecision(4), flops / 1e9, " GFLOP; inputs ",
                megabytes(floats_of(graph.sources())), ", outputs ",
                megabytes(floats_of(graph.outputs())), ", intermediates ", megabytes(workspace),
                "\n");
}

}  // namespace tailfuse::plan
