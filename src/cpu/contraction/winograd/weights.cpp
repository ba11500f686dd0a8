#include "cpu/contraction/winograd/algorithm.h"

#include <cfloat>
#include <cmath>

#include "base/parallel.h"
#include "cpu/contraction/paired/kernels.h"
#include "cpu/contraction/weights.h"
#include "cpu/contraction/winograd/kernels.h"
#include "cpu/dispatch.h"

namespace tailfuse::cpu::winograd {
namespace {

// So many input channels go through all passes at once, which keeps those in the near caches.
constexpr Index kBlockDepth = 16;
alignas(64) constexpr std::array<float, kBlockDepth * kCell> kNoWeights{};

// The weights of some input channels at one tap or slot make a line, which has a cell for each.
struct Lines {
  float* first;
  Index pitch;

  float* operator[](Index line) const { return first + line * pitch; }
};

// Turns the lines [outer][tap][inner] into [slot][outer][chunk][inner].
void transform_axis(const OwnKernels& own, const Cut& axis, const Sliding& sliding, Index outer,
                    Index inner, Index cells, Lines out, Lines in) {
  const Index lines = outer * axis.chunks * inner;
  TapTransform task{.out_step = lines * out.pitch,
                    .cells = cells,
                    .points = static_cast<int>(axis.points()),
                    .taps = static_cast<int>(axis.taps)};
  for (Index phase = 0; phase < axis.phases; ++phase) {
    task.slots = static_cast<int>(axis.slots_of(phase));
    task.out = out[axis.first_slot(phase) * lines];
    for (Index o = 0; o < outer; ++o) {
      for (Index first = 0; first < axis.chunks * axis.taps; first += axis.taps) {
        for (Index i = 0; i < inner; ++i, task.out += out.pitch) {
          for (Index tap = 0; tap < axis.taps; ++tap) {
            const Index index = kernel_index(sliding, phase, first + tap);
            task.in[tap] = tap < axis.taps_of(phase) && index < sliding.kernel
                               ? in[(o * sliding.kernel + index) * inner + i]
                               : kNoWeights.data();
          }
          own.transform_taps(task);
        }
      }
    }
  }
}

// For 16 outputs, the sum over taps of (sum of w^4) + (sum of w)^4 / depth. The first term bounds
// what inputs of mixed signs can add up to, and the second what their mean can.
std::array<float, kCell> slab_gains(const Contraction& layer, const WeightPacker& packer,
                                    Index slab, Scratch& spare) {
  const Index pitch = std::min(layer.depth, kBlockDepth) + 1;
  float* const sums = spare.reserve(layer.taps * (1 + pitch) * kCell);
  float* const plain = std::fill_n(sums, layer.taps * kCell, 0.0f);
  std::array<float, kCell> gains{};
  gains.fill(FLT_MIN * static_cast<float>(layer.taps * layer.depth));  // For what underflows.
  for (Range some; some.end < layer.depth;) {
    some = {some.end, std::min(some.end + kBlockDepth, layer.depth)};
    packer.pack_channels(slab, some, pitch, plain);
    for (Index tap = 0; tap < layer.taps; ++tap)
      packer.kernels().add_gains(gains.data(), sums + tap * kCell, plain + tap * pitch * kCell,
                                 some.size());
  }
  for (Index i = 0; i < layer.taps * kCell; ++i)
    gains[i % kCell] += sums[i] * sums[i] * (sums[i] * sums[i]) / static_cast<float>(layer.depth);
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

void Winograd::pack_slab(const Stage& stage, const WeightPacker& packer, Index slab, float* out,
                         Scratch& spare) const {
  const Contraction& layer = stage.layer();
  const std::vector<Sliding>& sliding = stage.steps[0].sliding;
  const Kernels& kernels = packer.kernels();
  const Index per_tap = floats_per_tap(stage);
  const Index lines = floats_per_slab(stage) / per_tap;
  // With one more, the lines do not share their places in the cache.
  const Index cells = std::min(layer.depth, kBlockDepth) + 1;
  const Index pitch = cells * kCell;
  const Index passes = std::ranges::count_if(form_, &Cut::transformed);
  float* const plain = spare.reserve((layer.taps + (passes - 1) * lines) * pitch);
  float* const values = out + (pairs_ ? paired::kSlabHead : 0);
  for (Range some; some.end < layer.depth;) {
    some = {some.end, std::min(some.end + kBlockDepth, layer.depth)};
    packer.pack_channels(slab, some, cells, plain);
    Lines from = {plain, pitch};
    Index outer = 1;
    Index inner = layer.taps;
    Index pass = 0;
    for (int a = 0; a < stage.rank(); ++a) {
      inner /= sliding[a].kernel;
      if (form_[a].transformed()) {
        Lines to = {values + some.begin * kCell, per_tap};
        if (pass + 1 < passes) to = {plain + (layer.taps + pass++ * lines) * pitch, pitch};
        transform_axis(own_kernels<OwnKernels>(kernels), form_[a], sliding[a], outer, inner,
                       some.size(), to, from);
        from = to;
      }
      outer *= weight_slots(form_[a], sliding[a]);
    }
  }
  for (Index line = 0; pairs_ && line < lines; ++line)
    own_kernels<paired::OwnKernels>(kernels).equalise_columns(
        out + line * per_tap, values + line * per_tap, layer.depth, slab);
}

PackedWeights Winograd::pack(const Stage& stage, const WeightPacker& packer, int threads) const {
  const std::vector<Sliding>& sliding = stage.steps[0].sliding;
  const Index slabs = packer.slabs();
  const Index per_slab = stage.layer().loops.packs_ahead ? floats_per_slab(stage) : 0;

  PackedWeights packed{.data = allocate(slabs * per_slab),
                       .gains = std::vector<double>(slabs * kCell)};
  std::vector<Scratch> spares(threads);
  parallel_for(slabs, packer.worth_sharing() ? threads : 1, [&](Index slab, int worker) {
    std::ranges::copy(slab_gains(stage.layer(), packer, slab, spares[worker]),
                      &packed.gains[slab * kCell]);
    if (per_slab > 0)
      pack_slab(stage, packer, slab, packed.data.get() + slab * per_slab, spares[worker]);
  });

  Index taps = 1;  // Of one output.
  for (const Sliding& axis : sliding) taps *= axis.most_taps();
  packed.gains.resize(stage.domain[stage.lane_axis]);
  for (double& gain : packed.gains) gain = std::sqrt(gain * static_cast<double>(taps));
  return packed;
}

}  // namespace tailfuse::cpu::winograd
