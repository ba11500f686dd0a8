// Maps of the form a * x + b, which averages can pass.
#pragma once

#include "rewrite/editor.h"

namespace tailfuse::rewrite {

// The node, if it is affine in its first operand, does not widen that, and has no other user.
std::optional<Node> affine_map(const Editor& editor, Id id);

// Whether a and b are constant along the axis.
bool is_uniform_along(const Editor& editor, const Node& f, int axis);

// Ensures that a and b are finite, and that no large part of x cancels in f: the rounding of the
// mean of x would then show.
bool ensure_commutes_with_mean(Editor& editor, const Node& f);

}  // namespace tailfuse::rewrite
