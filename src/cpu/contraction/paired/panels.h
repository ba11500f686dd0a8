// The weights of paired products. Each term has a factor for the input, and its reciprocal for the
// weights. Then come the panels, unless each tile packs its own: [slab of 16 outputs][pass].
#pragma once

#include "cpu/contraction/paired/kernels.h"
#include "cpu/contraction/weights.h"

namespace tailfuse::cpu::paired {

// An output's terms, which count its taps and within those its input channels, in even passes.
struct Passes {
  explicit Passes(const Contraction& layer)
      : terms(layer.taps * layer.depth),
        count(ceil_div(terms, layer.is_linear ? kMostTermsInPass : kPassDepth)),
        step(round_up(ceil_div(terms, count), kCell)) {}

  Range operator[](Index pass) const { return {pass * step, std::min((pass + 1) * step, terms)}; }
  Index panel_floats() const { return kHeadFloats + step * kCell; }

  // Where things start in the packed weights.
  Index input_factors(Index pass) const { return pass * step; }
  Index weight_factors(Index pass) const { return (count + pass) * step; }
  Index panel(Index slab, Index pass) const {
    return 2 * count * step + (slab * count + pass) * panel_floats();
  }

  Index terms;
  Index count;
  Index step;
};

inline bool passes_screen(const float* panel) {
  return panel[offsetof(PanelHead, failures) / sizeof(float)] == 0;
}

PackedWeights pack_weights(const Stage& stage, const WeightPacker& packer, int threads);

// For a layer with one tap.
void pack_panel(const WeightPacker& packer, const float* packed, const Passes& passes, Index slab,
                Index pass, float* panel, bool fetches_next = false);

}  // namespace tailfuse::cpu::paired
