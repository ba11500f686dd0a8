#include "rewrite/collapse.h"

namespace tailfuse::rewrite {
namespace {

// Output channels are multiplied sixteen at a time.
Size work(const TracedGraph& graph, const Node& product) {
  const Size& channels = product.shape[channel_axis(product)];
  return flops_of(graph, product) / channels * (ceil_div(channels, 16) * 16);
}

}  // namespace

Span multiples_between(Index low, Index high, Index factor, Index extent) {
  const Index first = std::max<Index>(ceil_div(low, factor), 0);
  const Index end = std::min(ceil_div(high, factor), extent);
  return first < end ? Span{first, end - first} : Span{};
}

ir::Folding folded_again(ir::Folding before, ir::Folding more) {
  if (before.growth == 0) return more;
  return {before.growth * more.growth, before.gentle && more.gentle};
}

Id add_span_sum(Editor& editor, Id x, int axis, const std::vector<Span>& spans, Index step) {
  Attributes at{.stride = {step}, .axes = {axis}};
  for (const auto [first, count] : spans) {
    at.padding.push_back(first);
    at.window.push_back(count);
  }
  return editor.add(Op::span_sum, {x}, at);
}

std::optional<Id> replace_if_cheaper(Editor& editor, Id old, const Node& collapsed,
                                     std::string_view what) {
  constexpr Index kPerElementSummed = 24;
  constexpr Index kForTheStages = 2'000'000;
  // What it replaces could have used a fast algorithm, which about halves the work.
  constexpr Index kLeastGainInHalves = 5;
  const Node& before = editor[old];
  ir::Folding folding = collapsed.folding;
  folding.precision = before.folding.growth > 0 ? before.folding.precision : before.precision;
  const Id id = editor.add({.op = collapsed.op,
                            .operands = collapsed.operands,
                            .attributes = collapsed.attributes,
                            .folding = folding});
  Size after = work(editor.graph(), editor[id]) + kForTheStages;
  for (int i = 0; i < 2; ++i) {
    if (collapsed.operands[i] != before.operands[i])
      after += kPerElementSummed * element_count(editor[before.operands[i]].shape);
  }
  if (!editor.is_forced() && after * kLeastGainInHalves > 2 * work(editor.graph(), before))
    return std::nullopt;
  editor.unwatch(old);
  editor.watch(id);
  editor.note(concat("the ", what, " moves into the operands of ", ir::info(before.op).name));
  return id;
}

}  // namespace tailfuse::rewrite
