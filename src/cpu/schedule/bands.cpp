#include "cpu/schedule/passes.h"

#include "plan/plan.h"

namespace tailfuse::cpu {
namespace {

// The floats of their workspaces that some tasks touch.
struct Band {
  Range tasks;
  Range read{};
  Range written{};
};

struct Banding {
  int stage = 0;
  int result = 0;  // The workspace.
  std::vector<Band> bands{};
};

// Covers the elements of a value that have these indices along `axis`, with its spare channels.
Range addresses(const Schedule& plan, Id id, int axis, Range indices) {
  if (indices.empty()) return {};
  const plan::Placement& place = plan.placements[id];
  Range found = {place.offset, place.offset + 1};
  for (int a = 0; a < plan.graph[id].rank(); ++a) {
    const Range along =
        a == axis ? indices
                  : Range{0, plan.graph[id].shape[a] + (a == 1 ? place.spare_channels : 0)};
    const Index first = along.begin * place.strides[a];
    const Index last = (along.end - 1) * place.strides[a];
    found = {found.begin + std::min(first, last), found.end + std::max(first, last)};
  }
  return found;
}

// A fast method reads the inputs of whole spans of its grid, which may reach past a tile. So may
// any that the stage steps down to.
Index grid_reach(const Schedule& plan, const Stage& stage, int axis) {
  Index span = 1;
  if (!stage.is_fast()) return 0;
  for (const Offer& offer : offers(plan, stage, {.otherwise = Use::if_it_pays})) {
    for (const auto& method : offer.methods) span = std::max(span, method->grid[axis].span);
  }
  return span > 1 ? span : 0;
}

Range contraction_reads(const Stage& stage, int axis, Range out, Index reach) {
  if (out.empty()) return {};
  return stage.steps[0].sliding[axis].input_range(
      {std::max<Index>(out.begin - reach, 0), std::min(out.end + reach, stage.domain[axis])});
}

// Tasks are numbered with `axis` outermost, so each band is a stretch of them.
std::vector<Band> cut_into_bands(const Schedule& plan, const Stage& stage, const Step& result,
                                 int axis, Index least_tasks) {
  constexpr Index kMostBands = 16;
  const Index layers = ceil_div(stage.tile_counts[axis], stage.task[axis]);
  const Index tasks_each = stage.task_count() / layers;
  const Index count = std::min(kMostBands, layers / ceil_div(least_tasks, tasks_each));
  const int input = plan.placements[stage.intake.source].buffer;
  const Index reach = grid_reach(plan, stage, axis);
  std::vector<Band> bands;
  std::vector<Range> ranges(stage.steps.size());
  for (Index b = 0; b < count; ++b) {
    const Range own = {layers * b / count, layers * (b + 1) / count};
    Band& band = bands.emplace_back(Band{{own.begin * tasks_each, own.end * tasks_each}});
    const Index end = std::min(own.end * stage.task[axis], stage.tile_counts[axis]);
    for (Index tile = own.begin * stage.task[axis]; tile < end; ++tile) {
      needed_ranges(plan.graph, stage, axis, tile, ranges);
      band.written.widen(addresses(plan, result.node, axis, owned_range(result, axis, tile)));
      band.read.widen(addresses(plan, stage.intake.source, axis,
                                contraction_reads(stage, axis, ranges[0], reach)));
      for (int s = 0; s < length(stage.steps); ++s) {
        const Id id = stage.steps[s].node;
        if (stage.steps[s].action == Action::load && plan.placements[id].buffer == input)
          band.read.widen(addresses(plan, id, axis, ranges[s]));
      }
    }
  }
  return bands;
}

// Whether the stage's convolution is the last to read its input's workspace, and only by position.
bool uses_up_its_input(const Schedule& plan, int s) {
  const Stage& stage = plan.stages[s];
  if (!stage.contraction || stage.layer().is_linear || stage.layer().is_planar) return false;
  const int buffer = plan.placements[stage.intake.source].buffer;
  if (buffer < plan.first_workspace ||
      plan.workspaces[buffer - plan.first_workspace].last_stage != s)
    return false;
  std::vector<Id> readers = stage.intake.nodes;
  readers.push_back(stage.steps[0].node);
  Index uses = 0;
  for (const Id id : readers) {
    if (plan.graph[id].kind() == Kind::gather) return false;
    uses += std::ranges::count(plan.graph[id].operands, buffer,
                               [&](Id operand) { return plan.placements[operand].buffer; });
  }
  // An open reduction reads its centre again after the last band.
  const auto stands_in_the_way = [&](const Step& step) {
    const auto is_there = [&](Id id) { return plan.placements[id].buffer == buffer; };
    return (step.stored && is_there(step.node)) ||
           (step.open && is_there(plan.graph[step.node].operands.back()));
  };
  return uses == 1 && std::ranges::none_of(stage.steps, stands_in_the_way);
}

// The step that alone writes a workspace which begins its life in this stage.
const Step* fresh_result(const Schedule& plan, int s) {
  const std::vector<Step>& steps = plan.stages[s].steps;
  const auto buffer_of = [&](const Step& step) {
    return step.stored ? plan.placements[step.node].buffer : -1;
  };
  for (const Step& step : steps) {
    const int index = buffer_of(step) - plan.first_workspace;
    if (index >= 0 && !step.open && plan.workspaces[index].first_stage == s &&
        plan.placements[step.node].channel_offsets.empty() &&
        std::ranges::count(steps, buffer_of(step), buffer_of) == 1)
      return &step;
  }
  return nullptr;
}

// Also tells the result's workspace by how much it may overlap the input's.
std::optional<Banding> try_bands(Schedule& plan, int s, int threads, bool forced) {
  constexpr Index kLeastFloats = 1 << 20;
  constexpr Index kTasksPerThread = 4;  // Threads wait for each other after each band.
  const Stage& stage = plan.stages[s];
  const Step* const result = fresh_result(plan, s);
  if (result == nullptr || plan.relay_of(s) != nullptr || !uses_up_its_input(plan, s))
    return std::nullopt;
  if (has_16_bits(plan.graph[result->node].dtype) ||
      has_16_bits(plan.graph[stage.intake.source].dtype))
    return std::nullopt;
  const int input = plan.placements[stage.intake.source].buffer - plan.first_workspace;
  if (!forced && plan.workspaces[input].floats < kLeastFloats) return std::nullopt;
  const int axis = stage.domain[0] > 1 ? 0 : 2;
  Banding banding{s, plan.placements[result->node].buffer - plan.first_workspace,
                  cut_into_bands(plan, stage, *result, axis,
                                 forced || threads == 1 ? 1 : kTasksPerThread * threads)};
  if (banding.bands.size() < 2) return std::nullopt;

  plan::Overlap overlap{.input = input};
  for (auto writer = banding.bands.begin(); writer != banding.bands.end(); ++writer) {
    for (auto reader = banding.bands.begin(); reader != banding.bands.end(); ++reader) {
      if (writer->written.empty() || reader->read.empty()) continue;
      if (reader >= writer)
        overlap.below = std::max(overlap.below, writer->written.end - reader->read.begin);
      if (reader <= writer)
        overlap.above = std::max(overlap.above, reader->read.end - writer->written.begin);
    }
  }
  plan.workspaces[banding.result].overlap = overlap;
  return banding;
}

}  // namespace

void lay_out_with_bands(Schedule& plan, int threads, Use use) {
  const bool forced = use == Use::wherever_possible;
  for (Stage& stage : plan.stages) stage.bands.clear();
  for (plan::Workspace& workspace : plan.workspaces) workspace.overlap = {};
  plan.workspace_floats = lay_out(plan.workspaces);
  const std::vector<plan::Workspace> apart = plan.workspaces;
  std::vector<Banding> bandings;
  for (int s = 0; use != Use::never && s < length(plan.stages); ++s) {
    if (auto banding = try_bands(plan, s, threads, forced)) bandings.push_back(std::move(*banding));
  }
  if (bandings.empty()) return;
  const Index floats = lay_out(plan.workspaces);
  if (!forced && floats > plan.workspace_floats / 10 * 9) {
    plan.workspaces = apart;
    return;
  }
  plan.workspace_floats = floats;
  for (const Banding& banding : bandings) {
    const plan::Workspace& result = plan.workspaces[banding.result];
    const plan::Workspace& input = plan.workspaces[result.overlap.input];
    if (result.offset + result.floats <= input.offset ||
        input.offset + input.floats <= result.offset)
      continue;
    std::vector<Range>& bands = plan.stages[banding.stage].bands;
    for (const Band& band : banding.bands) bands.push_back(band.tasks);
    if (result.offset > input.offset) std::ranges::reverse(bands);
  }
}

}  // namespace tailfuse::cpu
