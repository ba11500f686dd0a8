// Stages that hold whole rows in registers, as a norm or a softmax from memory does. See
// kernels/rows.h.
#pragma once

#include <optional>

#include "cuda/schedule/growth.h"

namespace tailfuse::cuda {

// A reduction's input as a grid of `results` boxes of shape `terms`.
struct Grouping {
  // `input` is the operand's shape, or that of its tiles' partial results.
  Grouping(const Node& reduction, const Shape& input);

  // Whether the last axis that has any length is reduced, so that a row's terms are neighbours.
  bool has_adjacent_terms() const;
  bool operator==(const Grouping&) const = default;

  Shape results;
  Shape terms;
  Index copies = 1;  // The channels that share a group's result.
};

struct RowStage {
  Stage stage;
  Grouping grouping;
  int team = 1;  // The threads that hold one row.
};

// None unless the nodes from `seed` on would otherwise read a tensor twice, and its rows fit.
std::optional<RowStage> choose_rows(const Progress& progress, Id seed);

}  // namespace tailfuse::cuda
