// Winograd's algorithm along each axis of a convolution. No form is used that would amplify
// rounding errors over ten times.
#pragma once

#include "cpu/schedule/stage.h"

namespace tailfuse::cpu::winograd {

inline constexpr int kMostSpan = 21;  // A bit for each output of three axes fits a word.
// Of errors. Past this, outputs of ordinary size would fail the screen.
inline constexpr double kMostGrowth = 10;

// An axis is cut into patches, on a grid that does not depend on the stage's tiles. A patch turns
// points() inputs into `outputs` outputs of each phase, and its phases share one input transform.
// The default is an axis that only counts patches, like the batch.
struct Cut {
  bool direct = false;  // Not cut up: its taps are summed as in a direct convolution.
  Index outputs = 1;
  Index taps = 1;
  Index phases = 1;
  Index short_phases = 0;  // So many come first that lack the last tap, and so the last point.
  Index first_output = 0;  // Of patch 0. It may lie before the tensor, as may the next.
  Index first_input = 0;
  // So many patches interleave, and each takes every so many inputs and outputs.
  Index dilation = 1;
  // A long kernel is cut into chunks of `taps`, which is then also `outputs`. So chunk c finds its
  // inputs already transformed, in the patch that lies c further on.
  Index chunks = 1;

  bool transformed() const { return taps > 1; }
  Index points() const { return outputs + taps - 1; }
  Index span() const { return outputs * phases * dilation; }
  Index spare_patches() const { return (chunks - 1) * dilation; }  // For the last ones' chunks.
  Index output_of(Index patch) const {
    return first_output + patch / dilation * span() + patch % dilation;
  }
  Index input_of(Index patch) const {
    return first_input + patch / dilation * outputs * dilation + patch % dilation;
  }

  Index taps_of(Index phase) const { return taps - (phase < short_phases ? 1 : 0); }
  Index points_of(Index phase) const { return outputs + taps_of(phase) - 1; }
  Index products() const { return phases * points() - short_phases; }
  // A single tap has the same value at every point, so one slot of the weights holds it.
  Index slots_of(Index phase) const { return taps_of(phase) == 1 ? 1 : points_of(phase); }
  Index first_slot(Index phase) const;

  Range patches(Range out) const;
  // With padding.
  Range inputs(Range patches) const;
};

using Form = std::vector<Cut>;  // One for each axis.

// That of a max-pool which the last transform takes, along each axis.
using Window = Extents;
inline constexpr Window kUnpooled = [] {
  Window ones{};
  for (Index& each : ones) each = 1;
  return ones;
}();

// Where the kernel holds the tap of this phase that meets input `tap` of an output's window.
Index kernel_index(const Sliding& sliding, Index phase, Index tap);

// The weights that one pair of channels has along this axis, once transformed.
Index weight_slots(const Cut& axis, const Sliding& sliding);

// How many times the transforms amplify rounding errors, at the worst output of a patch.
double error_growth(const Form& axes);

// The ways to run a convolution that are accurate enough.
std::vector<Form> accurate_forms(const std::vector<Sliding>& sliding);

}  // namespace tailfuse::cpu::winograd
