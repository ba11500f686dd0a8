#include "cpu/contraction/winograd/algorithm.h"

#include <cfloat>
#include <cmath>

#include "base/parallel.h"
#include "cpu/contraction/paired/kernels.h"
#include "cpu/contraction/weights.h"
#include "cpu/dispatch.h"
#include "cpu/kernels/winograd_matrices.h"

namespace tailfuse::cpu::winograd {
namespace {

static_assert(kMostPoints <= kMostTerms);

// Turns [outer][tap][inner] into [slot][outer][chunk][inner].
void transform_axis(const Kernels& kernels, const Cut& axis, const Sliding& sliding, Index outer,
                    Index inner, float* out, const float* in) {
  const Matrix matrix =
      evaluation_matrix(static_cast<int>(axis.points()), static_cast<int>(axis.taps));
  for (Index phase = 0; phase < axis.phases; ++phase) {
    for (Index slot = 0; slot < axis.slots_of(phase); ++slot) {
      for (Index i = 0; i < outer * axis.chunks; ++i, out += inner) {
        std::array<Term, kMostTerms> terms;
        int count = 0;
        for (Index tap = 0; tap < axis.taps_of(phase); ++tap) {
          const Index index = kernel_index(sliding, phase, i % axis.chunks * axis.taps + tap);
          if (matrix[slot][tap] == 0 || index >= sliding.kernel) continue;
          terms[count++] = {in + (i / axis.chunks * sliding.kernel + index) * inner,
                            static_cast<float>(matrix[slot][tap])};
        }
        if (count == 0) terms[count++] = {in, 0};
        kernels.combine(out, terms.data(), count, inner / kCell);
      }
    }
  }
}

// For 16 outputs, the sum over taps of (sum of w^4) + (sum of w)^4 / depth. The first term bounds
// what inputs of mixed signs can add up to, and the second what their mean can.
std::array<float, kCell> slab_gains(const Kernels& kernels, const float* panel, Index taps,
                                    Index depth) {
  std::array<float, kCell> gains{};
  gains.fill(FLT_MIN * static_cast<float>(taps * depth));  // For what underflows.
  for (Index tap = 0; tap < taps; ++tap)
    kernels.add_gains(gains.data(), panel + tap * depth * kCell, depth);
  return gains;
}

}  // namespace

Index Winograd::floats_per_tap(const Stage& stage) const {
  return stage.layer().depth * kCell + (pairs_ ? paired::kSlabHead : 0);
}

Index Winograd::floats_per_slab(const Stage& stage) const {
  Index floats = floats_per_tap(stage);
  for (int axis = 0; axis < stage.rank(); ++axis)
    floats *= weight_slots(form_[axis], stage.steps[0].sliding[axis]);
  return floats;
}

PackedWeights Winograd::pack(const Stage& stage, const WeightPacker& packer, int threads) const {
  const Contraction& contraction = stage.layer();
  const std::vector<Sliding>& sliding = stage.steps[0].sliding;
  const Index slabs = packer.slabs();
  const Index per_slab = floats_per_slab(stage);
  const auto passes = std::ranges::count_if(form_, &Cut::transformed) + (pairs_ ? 1 : 0);

  PackedWeights packed{.data = allocate(slabs * per_slab),
                       .gains = std::vector<double>(slabs * kCell)};
  std::vector<Scratch> spares(threads);
  parallel_for(slabs, packer.worth_sharing() ? threads : 1, [&](Index slab, int worker) {
    // The passes go back and forth between the two, and end in the first. Pairs take one more.
    float* from = packed.data.get() + slab * per_slab;
    float* to = spares[worker].reserve(per_slab);
    if (passes % 2 == 1) std::swap(from, to);
    packer.pack_channels(slab, {0, contraction.depth}, contraction.depth, from);
    std::ranges::copy(slab_gains(packer.kernels(), from, contraction.taps, contraction.depth),
                      &packed.gains[slab * kCell]);

    Index outer = 1;
    Index inner = contraction.taps * contraction.depth * kCell;
    for (int a = 0; a < stage.rank(); ++a) {
      const Cut& axis = form_[a];
      inner /= sliding[a].kernel;
      if (axis.transformed()) {
        transform_axis(packer.kernels(), axis, sliding[a], outer, inner, to, from);
        std::swap(from, to);
      }
      outer *= weight_slots(axis, sliding[a]);
    }
    for (Index i = 0; pairs_ && i < outer; ++i) {
      own_kernels<paired::OwnKernels>(packer.kernels())
          .equalise_columns(to + i * floats_per_tap(stage), from + i * inner, contraction.depth,
                            slab);
    }
  });

  Index taps = 1;  // Of one output.
  for (const Sliding& axis : sliding) taps *= axis.most_taps();
  packed.gains.resize(stage.domain[stage.lane_axis]);
  for (double& gain : packed.gains) gain = std::sqrt(gain * static_cast<double>(taps));
  return packed;
}

}  // namespace tailfuse::cpu::winograd
