// How the gradient of a convolution's weights is cut up. It is a sum over samples and positions,
// and a task takes one **share** of those for one **pane** of the weights. It goes through its
// share chunk by chunk. None of this depends on the thread count.
#pragma once

#include "cpu/routine/gradient/kernels.h"
#include "cpu/schedule/schedule.h"

namespace tailfuse::cpu::gradient {

struct WeightPlan {
  WeightPlan(const Schedule& plan, const Node& node, bool allows_winograd = true);

  // Along the samples or the positions.
  struct Axis {
    Sliding sliding{};
    // Above 1, the axis is cut into Winograd's patches. A kernel may be longer if that is also
    // their number of outputs: each further piece of it then finds its inputs in the next patch.
    int patch_taps = 1;
    Index chunk = 1;  // In terms.

    bool is_cut() const { return patch_taps > 1; }
    // The sum has a term for each output, or for each patch.
    Index outputs_per_term() const { return is_cut() ? kPatchOutputs : 1; }
    Index terms() const { return ceil_div(sliding.output, outputs_per_term()); }
    Index chunks() const { return ceil_div(terms(), chunk); }
    Index direct_taps() const { return ceil_div(sliding.kernel, patch_taps); }
    Index taps() const { return direct_taps() * patch_taps; }  // Some may lie past the kernel.
    // What some terms read, with any padding.
    Range outputs(Range some) const {
      return {some.begin * outputs_per_term(), some.end * outputs_per_term()};
    }
    Range inputs(Range some) const;
  };

  // Channels of the input and of the gradient, whose products are summed. If it has several groups,
  // only the products within each count.
  struct Pane {
    Range in;
    Range out;
  };

  Index panes() const;
  Pane pane(Index index) const;
  Index chunks() const;
  Box chunk(Index index) const;  // In terms.
  bool is_fast() const { return points > 1; }
  int patch_taps() const { return axes.back().patch_taps; }
  bool patches_have_rows() const { return points > points_for(patch_taps()); }
  // The floats from one position to the next, for so many channels of the input or the gradient.
  Index input_pitch(Index channels) const;
  static Index pitch(Index channels);
  std::string describe() const;

  std::vector<Axis> axes;  // The second is a stand-in for the channels.
  Index groups = 1;
  Index depth = 1;           // Input channels of one group,
  Index group_channels = 1;  // and its output channels.
  bool is_lanewise = false;  // Both are 1.
  Index taps = 1;
  Index direct_taps = 1;  // Those of each point.
  Index points = 1;
  Index pane_groups = 1;
  Index pane_in = 1;  // The most channels of a pane.
  Index pane_out = 1;
  Index shares = 1;

 private:
  void cut_axes(const Schedule& plan);
  void choose_panes(const Machine& machine);
  void choose_chunks(const Machine& machine, double most_terms);
};

}  // namespace tailfuse::cpu::gradient
