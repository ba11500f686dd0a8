#include "rewrite/collapse.h"

namespace tailfuse::rewrite {
namespace {

// Output channels are multiplied sixteen at a time.
double work(const ir::Graph& graph, const Node& product) {
  const Index channels = product.shape[channel_axis(product)];
  return ir::flops(graph, product) * static_cast<double>(round_up(channels, 16)) /
         static_cast<double>(channels);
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
  constexpr double kPerElementSummed = 24;
  constexpr double kForTheStages = 2e6;
  // What it replaces could have used a fast algorithm, which about halves the work.
  constexpr double kLeastGain = 2.5;
  const Id id = editor.add({.op = collapsed.op,
                            .operands = collapsed.operands,
                            .attributes = collapsed.attributes,
                            .folding = collapsed.folding});
  const Node before = editor[old];
  double after = work(editor.graph(), editor[id]) + kForTheStages;
  for (int i = 0; i < 2; ++i) {
    if (collapsed.operands[i] != before.operands[i])
      after +=
          kPerElementSummed * static_cast<double>(element_count(editor[before.operands[i]].shape));
  }
  if (!editor.is_forced() && after * kLeastGain > work(editor.graph(), before)) return std::nullopt;
  editor.unwatch(old);
  editor.watch(id);
  editor.note(concat("the ", what, " moves into the operands of ", ir::info(before.op).name));
  return id;
}

}  // namespace tailfuse::rewrite
