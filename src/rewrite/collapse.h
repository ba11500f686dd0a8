// What the rules that move a sum into a contraction share.
//
// They reorder a sum of products, which holds only for finite operands. Any Inf or NaN that takes
// part makes the new result Inf or NaN as well, so watching that result tests them all. They also
// round sums before terms have cancelled, so they mark the new contraction for the error budget.
#pragma once

#include "rewrite/editor.h"

namespace tailfuse::rewrite {

inline constexpr Index kMostSpans = 64;

// The indices first, first + step, ..., and `count` of them.
struct Span {
  Index first = 0;
  Index count = 0;
};

// The i in [0, extent) with low <= i * factor < high.
Span multiples_between(Index low, Index high, Index factor, Index extent);

ir::Folding folded_again(ir::Folding before, ir::Folding more);

Id add_span_sum(Editor& editor, Id x, int axis, const std::vector<Span>& spans, Index step);

// Adds `collapsed` to stand for a sum over the contraction `old`, unless that saves too little.
std::optional<Id> replace_if_cheaper(Editor& editor, Id old, const Node& collapsed,
                                     std::string_view what);

}  // namespace tailfuse::rewrite
