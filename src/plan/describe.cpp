#include <iomanip>

#include "ir/text_form.h"
#include "plan/plan.h"

namespace tailfuse::plan {
namespace {

std::string megabytes(Index floats) {
  return concat(std::fixed, std::setprecision(2), static_cast<double>(floats) * sizeof(float) / 1e6,
                " MB");
}

std::string describe_winograd(const std::vector<WinogradAxis>& axes) {
  std::vector<std::string> outputs;
  std::vector<std::string> taps;
  std::string rest;
  Index phases = 1;
  for (int a = 0; a < length(axes); ++a) {
    if (axes[a].direct) rest = concat(", direct along axis ", a);
    if (!axes[a].transformed()) continue;
    outputs.push_back(concat(axes[a].outputs));
    taps.push_back(concat(axes[a].taps));
    phases *= axes[a].phases;
    if (axes[a].chunks > 1) rest = concat(", on ", axes[a].chunks, " chunks of the kernel");
  }
  return concat("winograd F(", join(outputs, "x"), ", ", join(taps, "x"), ")",
                phases > 1 ? concat(" in ", phases, " phases") : "", rest);
}

std::string describe_blocks(const Stage& stage, int levels) {
  Shape block = stage.domain;
  for (int a = 0; a < stage.rank(); ++a)
    block[a] = std::min(block[a], stage.tile[a] * stage.task[a]);
  if (levels == 0) return concat("streamed weights, in blocks of ", block);
  return concat("strassen, ", levels, levels == 1 ? " level" : " levels", ", in blocks of ", block);
}

std::string describe_direct(const Step& step, const Contraction& contraction) {
  Index phases = 1;
  for (const Sliding& axis : step.sliding) phases *= std::min(axis.tap_step(), axis.output);
  return concat("direct", phases > 1 ? concat(" in ", phases, " phases") : "", ", ",
                contraction.lanes == Lanes::groups ? "each lane on its own input"
                : contraction.lanes == Lanes::inputs
                    ? "by dot products"
                    : concat(contraction.depth_block, " input channels at a time"));
}

std::string describe_destination(const Plan& plan, const Step& step) {
  const int buffer = plan.placements[step.node].buffer;
  return concat(step.open ? "merged across tiles, " : "", "stored to ",
                buffer < plan.first_workspace
                    ? concat("output ", buffer - length(plan.graph.sources()))
                    : "a workspace");
}

}  // namespace

std::string describe_algorithm(const Stage& stage) {
  const Contraction& contraction = stage.contraction.value();
  if (!contraction.winograd.empty()) return describe_winograd(contraction.winograd);
  if (stage.has_blocks()) return describe_blocks(stage, contraction.strassen_levels);
  return describe_direct(stage.steps[0], contraction);
}

std::string describe(const Plan& plan) {
  const ir::Graph& graph = plan.graph;
  std::string text;
  double flops = 0;
  for (int s = 0; s < length(plan.stages); ++s) {
    const Stage& stage = plan.stages[s];
    text += concat("stage ", s + 1, ": ", element_count(stage.tile_counts), " tiles of ",
                   stage.tile, " over ", stage.domain, ", lanes along axis ", stage.lane_axis,
                   stage.bands.empty()
                       ? ""
                       : concat(", in ", stage.bands.size(), " bands that overwrite the input"),
                   "\n");
    for (const ir::Id id : stage.head.nodes) {
      if (stage.contraction)
        text += concat("  ", graph.name(id), " = ", ir::print_definition(graph, id),
                       "  # while loading\n");
    }
    for (const Step& step : stage.steps) {
      const ir::Node& node = graph[step.node];
      if (step.action == Action::constant ||
          (step.action == Action::load && node.kind() != ir::Kind::view))
        continue;
      std::vector<std::string> remarks;
      if (step.action == Action::contract) remarks.push_back(describe_algorithm(stage));
      if (step.absorbed) remarks.emplace_back("in registers");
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
  return concat(text, std::setprecision(4), flops / 1e9, " GFLOP; inputs ",
                megabytes(floats_of(graph.sources())), ", outputs ",
                megabytes(floats_of(graph.outputs())), ", intermediates ",
                megabytes(plan.workspace_floats), "\n");
}

}  // namespace tailfuse::plan
