#include "rewrite/rewrite.h"

#include <array>
#include <cfloat>

#include "ir/text_form.h"
#include "rewrite/freeze.h"
#include "rewrite/rules.h"

namespace tailfuse::rewrite {
namespace {

struct Pass {
  std::string_view name;  // Empty for a pass that cannot be turned off.
  Rule rule;
  bool Target::* only_if = nullptr;
  Offers offers = Offers::floats;
  bool is_for_format3 = false;  // Other graphs have nothing for it, and are spared its time.
  bool trades_accuracy = false;
};

constexpr std::array kPasses = std::to_array<Pass>({
    {"drop_norm_addend", drop_norm_addend},
    {"", spell_out, nullptr, Offers::all, true},
    {"", drop_true_masks, nullptr, Offers::all, true},
    {"", sink_broadcast, nullptr, Offers::all, true},
    {"", float_masks, nullptr, Offers::floats, true},
    {"fuse_attention", fuse_attention, &Target::interprets, Offers::floats, true},
    {"", lower, nullptr, Offers::all},
    {"fuse_rotary", fuse_rotary, &Target::interprets, Offers::floats, true},
    {"sink_reshape", sink_reshape},
    {"sink_reshape", hoist_reshape},
    {"sink_permute", sink_permute, &Target::interprets},
    // A scale that costs nothing in the weights should not be moved past a pool first.
    {"fold_bias", fold_bias, &Target::frozen},
    {"fold_scale", fold_scale, &Target::frozen},
    {"fold_bias", fold_bias, &Target::frozen},
    // Nor should the sixth of a hard swish.
    {"merge_maps", merge_hardswish, &Target::interprets, Offers::floats_that_may_round},
    {"hoist_max_pool", hoist_max_pool},
    {"fold_bias", fold_bias},
    {"multiply_by_reciprocal", multiply_by_reciprocal, nullptr, Offers::floats_that_may_round},
    {"hoist_avg_pool", hoist_avg_pool},
    {"hoist_sum", hoist_sum},
    {"hoist_gather", hoist_gather, &Target::interprets, Offers::floats, true},
    {"fold_scale", fold_scale},
    {"fold_bias", fold_bias},  // A scale may have stood in its way.
    {.name = "fold_sum", .rule = fold_sum, .trades_accuracy = true},
    {.name = "fold_avg_pool", .rule = fold_avg_pool, .trades_accuracy = true},
    {.name = "fold_upsample", .rule = fold_upsample, .trades_accuracy = true},
    {"split_stride", split_stride, &Target::has_winograd},
    {"absorb_pad", absorb_pad, &Target::interprets},
    {"pad_ahead", pad_ahead, &Target::interprets},
    {"merge_phases", merge_phases, &Target::interprets},
    {"merge_maps", merge_maps, &Target::interprets, Offers::floats_that_may_round},
    {"round_in_product", round_in_product, &Target::has_bf16_dots, Offers::floats, true},
});

void settle_types(const ir::Graph& original, Draft& draft) {
  std::vector<Dtype> types;
  for (const Id id : original.outputs()) {
    if (element_count(original[id].shape) > 0) types.push_back(original[id].dtype);
  }
  draft.offers = Offers::all;
  Editor::apply(widen_for_routines, draft);
  convert_outputs(draft.graph, types);
  Editor::apply(widen_for_routines, draft);
}

// The sum of all watched values. It comes last, so that it changes no other stage.
void add_probe(Draft& draft) {
  TracedGraph& graph = draft.graph;
  const std::vector<bool> constant = made_of_params(graph);
  // Under `freeze`, these are then summed once.
  std::stable_partition(draft.watched.begin(), draft.watched.end(),
                        [&](Id id) { return constant[id]; });
  std::optional<Id> total;
  for (Id watched : draft.watched) {
    if (graph[watched].rank() == 0)
      watched = graph.add({.op = Op::reshape, .operands = {watched}, .attributes = {.shape = {1}}});
    Id sum = graph.add({.op = Op::sum, .operands = {watched}, .attributes = {.keepdim = true}});
    sum = graph.add({.op = Op::reshape, .operands = {sum}, .attributes = {.shape = {1}}});
    total = total ? graph.add({.op = Op::add, .operands = {*total, sum}}) : sum;
  }
  if (total) graph.add_output(*total);
}

}  // namespace

std::vector<std::string_view> names() {
  std::vector<std::string_view> found;
  for (const Pass& pass : kPasses) {
    if (!pass.name.empty() && std::ranges::count(found, pass.name) == 0) found.push_back(pass.name);
  }
  return found;
}

Interval interval_of(Condition condition) {
  constexpr float kModerate = 88;  // Where exp overflows, so that a probe can test it too.
  if (condition == Condition::moderate) return {-kModerate, kModerate};
  return {condition == Condition::finite ? -FLT_MAX : FLT_MIN, FLT_MAX};
}

Result run(const ir::Graph& graph, const std::map<std::string, bool>& forced, bool allow_guards,
           Target target) {
  ir::Trace trace;
  Draft draft{.graph = ir::traced(graph, trace), .allow_guards = allow_guards, .target = target};
  const bool has_storage_types = ir::uses_16_bits(graph);
  if (has_storage_types || target.least_precision != Dtype::float32)
    draft.graph = widened(draft.graph, target.least_precision);
  for (Id id = 0; id < graph.size(); ++id)
    draft.contractions += graph[id].kind() == Kind::contraction ? 1 : 0;
  std::vector<std::string>& notes = draft.notes;
  const bool is_format3 = ir::least_version(graph) >= 3;
  for (const Pass& pass : kPasses) {
    if (pass.is_for_format3 && !is_format3) continue;
    draft.offers = pass.offers;
    const auto option = forced.find(std::string(pass.name));
    draft.forced = option != forced.end();
    if ((draft.forced && !option->second) || (pass.only_if != nullptr && !(target.*pass.only_if)))
      continue;
    if (target.keeps_sums && pass.trades_accuracy) continue;
    const int first_note = length(notes);
    Editor::apply(pass.rule, draft);
    for (int i = first_note; i < length(notes); ++i) notes[i] = concat(pass.name, ": ", notes[i]);
  }
  if (has_storage_types) settle_types(graph, draft);
  add_probe(draft);
  return {ir::settled(draft.graph), std::move(draft.guards), !draft.watched.empty(),
          std::move(notes)};
}

std::string describe(const Result& result) {
  constexpr std::array kConditions = {"finite", "positive and finite", "within 88 of 0"};
  std::string text;
  for (const std::string& note : result.notes) text += concat("rewrite ", note, "\n");
  for (const Guard& guard : result.guards) {
    text +=
        concat("checked on each call: ", result.graph.name(result.graph.sources()[guard.source]),
               " is ", kConditions.at(static_cast<int>(guard.condition)), "\n");
  }
  if (result.probed)
    text += concat("checked after each call: output ", result.graph.outputs().size() - 1,
                   ", the probe, is finite\n");
  return text;
}

}  // namespace tailfuse::rewrite
