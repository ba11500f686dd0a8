#include "cpu/contraction/paired/panels.h"

#include <atomic>
#include <bit>
#include <cmath>

#include "base/parallel.h"
#include "cpu/dispatch.h"

namespace tailfuse::cpu::paired {
namespace {

// A channel of large inputs often has small weights. So each term gets a power of two that moves
// the typical size of its weights over to the input, going by a few slabs.
void find_factors(const Contraction& layer, const WeightPacker& packer, float* packed) {
  const Passes passes(layer);
  const Index samples = std::min<Index>(packer.slabs(), layer.frozen ? 8 : 2);
  const Buffer slab = allocate(passes.terms * kCell);
  std::vector<float> squares(passes.count * passes.step);
  float columns = 0;
  for (Index i = 0; i < samples; ++i) {
    const float* const w = slab.get();
    packer.pack_channels(i * packer.slabs() / samples, {0, layer.depth}, layer.depth, slab.get());
    std::array<float, kCell> shares{};
    for (Index k = 0; k < passes.terms; ++k) {
      for (int c = 0; c < kCell; ++c) shares[c] += w[k * kCell + c] * w[k * kCell + c];
    }
    for (float& share : shares) {
      share = share > 1e-25f && share < 1e35f ? static_cast<float>(passes.terms) / share : 0;
      columns += share > 0 ? 1 : 0;
    }
    for (Index k = 0; k < passes.terms; ++k) {
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int c = 0; c < kCell; ++c) sum += w[k * kCell + c] * w[k * kCell + c] * shares[c];
      squares[k] += sum;
    }
  }
  for (int k = 0; k < length(squares); ++k) {
    // Sizes between 1/2 and 2 keep a factor of 1, as a sample tells no more.
    const float square = squares[k] / columns;
    const int exponent = std::isfinite(square) ? std::ilogb(std::max(square, 1e-24f)) : 0;
    const int shift = (exponent + (exponent < 0 ? 1 : 0)) / 2;
    const float sign = is_negated(packer.kernels().vector_width, k) ? -1 : 1;
    packed[passes.input_factors(0) + k] = sign * std::bit_cast<float>((127 + shift) << 23);
    packed[passes.weight_factors(0) + k] = sign * std::bit_cast<float>((127 - shift) << 23);
  }
}

PanelSource source_of(const WeightPacker& packer, Index slab, Index term, const float* panel) {
  if (slab >= packer.slabs()) return {};
  const Tensor weights = packer.weights();
  const Address data = weights.data;
  const Index per_column = (*weights.strides)[0];
  const Index per_term = (*weights.strides)[1];
  const Index per_line = per_term == 1 ? per_column : per_term;
  return {(data + slab * kCell * per_column + term * per_term + (kCell - 1)).floats(),
          data.in_floats(per_line), data.in_floats(kCell * per_term), panel};
}

}  // namespace

void pack_panel(const WeightPacker& packer, const float* packed, const Passes& passes, Index slab,
                Index pass, float* panel, PanelSource next) {
  const Range terms = passes[pass];
  packer.pack_channels(slab, terms, terms.size(), panel + kHeadFloats);
  own_kernels<OwnKernels>(packer.kernels())
      .finish_panel(panel, terms.size(), packed + passes.weight_factors(pass), slab, next);
}

PackedWeights pack_weights(const Stage& stage, const WeightPacker& packer, int threads) {
  const Contraction& layer = stage.layer();
  const Passes passes(layer);
  const Index slabs = layer.loops.packs_ahead ? packer.slabs() : 0;
  Buffer buffer = allocate(passes.panel(slabs, 0));
  float* const packed = buffer.get();
  find_factors(layer, packer, packed);
  const bool has_padding = std::ranges::any_of(stage.steps[0].sliding, &Sliding::meets_padding);
  std::atomic<bool> is_finite = true;
  std::vector<Scratch> spares(threads);
  parallel_for(slabs, packer.worth_sharing() ? threads : 1, [&](Index slab, int worker) {
    if (!has_padding && layer.taps == 1) {
      for (Index pass = 0; pass < passes.count; ++pass) {
        const Index next = slab * passes.count + pass + 1;
        pack_panel(packer, packed, passes, slab, pass, packed + passes.panel(slab, pass),
                   source_of(packer, next / passes.count, next % passes.count * passes.step,
                             packed + passes.panel(0, next)));
      }
      return;
    }
    float* const plain = spares[worker].reserve(passes.terms * kCell);
    packer.pack_channels(slab, {0, layer.depth}, layer.depth, plain);
    if (!packer.are_finite(plain, passes.terms * kCell)) is_finite = false;
    for (Index pass = 0; pass < passes.count; ++pass) {
      const Range terms = passes[pass];
      float* const panel = packed + passes.panel(slab, pass);
      std::copy_n(plain + terms.begin * kCell, terms.size() * kCell, panel + kHeadFloats);
      own_kernels<OwnKernels>(packer.kernels())
          .finish_panel(panel, terms.size(), packed + passes.weight_factors(pass), slab, {});
    }
  });
  return {.data = std::move(buffer), .is_finite = is_finite};
}

}  // namespace tailfuse::cpu::paired
