#include "cpu/contraction/paired/panels.h"

#include <atomic>

#include "base/parallel.h"
#include "cpu/dispatch.h"

namespace tailfuse::cpu::paired {
namespace {

// A channel of large inputs often has small weights. So each term gets a power of two that moves
// the typical size of its weights over to the input, going by a few slabs.
void find_factors(const Contraction& layer, const WeightPacker& packer, int threads,
                  float* packed) {
  const Passes passes(layer);
  const OwnKernels& own = own_kernels<OwnKernels>(packer.kernels());
  const Index samples = std::min<Index>(packer.slabs(), layer.frozen ? 8 : 2);
  const Index terms = passes.count * passes.step;
  const Buffer squares = allocate(samples * terms);
  std::atomic<int> columns = 0;
  parallel_for(samples, packer.worth_sharing() ? threads : 1, [&](Index i, int) {
    const Buffer slab = allocate(terms * kCell);
    packer.pack_channels(i * packer.slabs() / samples, {0, layer.depth}, layer.depth, slab.get());
    std::fill(slab.get() + passes.terms * kCell, slab.get() + terms * kCell, 0.0f);
    columns += own.share_squares(squares.get() + i * terms, slab.get(), terms);
  });
  own.choose_factors(packed + passes.input_factors(0), packed + passes.weight_factors(0),
                     {squares.get(), samples, terms,
                      static_cast<float>(passes.terms) / static_cast<float>(columns)});
}

// Where the micro-kernel can read them, or null.
Columns in_place(const WeightPacker& packer, Index slab, Range terms) {
  const Tensor weights = packer.weights();
  const Index per_column = (*weights.strides)[0];
  const Index per_term = (*weights.strides)[1];
  if (!weights.data.holds_floats() || (slab + 1) * kCell > packer.outputs() ||
      (per_column != 1 && (per_term != 1 || terms.size() % kCell != 0)))
    return {};
  return {weights.data.floats() + slab * kCell * per_column + terms.begin * per_term, per_column,
          per_term};
}

}  // namespace

void pack_panel(const WeightPacker& packer, const float* packed, const Passes& passes, Index slab,
                Index pass, float* panel, bool fetches_next) {
  const Range terms = passes[pass];
  PanelPacking task{.from = in_place(packer, slab, terms),
                    .terms = terms.size(),
                    .factors = packed + passes.weight_factors(pass),
                    .slab = slab};
  alignas(64) std::array<float, Index{kMostTermsInPass} * kCell> staged;
  if (task.from.first == nullptr) {
    packer.pack_channels(slab, terms, terms.size(), staged.data());
    task.from = {staged.data(), 1, kCell};
  }
  if (fetches_next) {
    task.next =
        in_place(packer, slab + (pass + 1) / passes.count, passes[(pass + 1) % passes.count]);
    task.next_head = panel + passes.panel_floats();
  }
  own_kernels<OwnKernels>(packer.kernels()).pack_panel(panel, task);
}

PackedWeights pack_weights(const Stage& stage, const WeightPacker& packer, int threads) {
  const Contraction& layer = stage.layer();
  const Passes passes(layer);
  const Index slabs = layer.loops.packs_ahead ? packer.slabs() : 0;
  Buffer buffer = allocate(passes.panel(slabs, 0));
  float* const packed = buffer.get();
  find_factors(layer, packer, threads, packed);
  const bool has_padding = std::ranges::any_of(stage.steps[0].sliding, &Sliding::meets_padding);
  std::atomic<bool> is_finite = true;
  std::vector<Scratch> spares(threads);
  parallel_for(slabs, packer.worth_sharing() ? threads : 1, [&](Index slab, int worker) {
    if (!has_padding && layer.taps == 1) {
      for (Index pass = 0; pass < passes.count; ++pass)
        pack_panel(packer, packed, passes, slab, pass, packed + passes.panel(slab, pass), true);
      return;
    }
    float* const plain = spares[worker].reserve(passes.terms * kCell);
    packer.pack_channels(slab, {0, layer.depth}, layer.depth, plain);
    if (!packer.are_finite(plain, passes.terms * kCell)) is_finite = false;
    for (Index pass = 0; pass < passes.count; ++pass) {
      const Range terms = passes[pass];
      own_kernels<OwnKernels>(packer.kernels())
          .pack_panel(packed + passes.panel(slab, pass),
                      {.from = {plain + terms.begin * kCell, 1, kCell},
                       .terms = terms.size(),
                       .factors = packed + passes.weight_factors(pass),
                       .slab = slab});
    }
  });
  return {.data = std::move(buffer), .is_finite = is_finite};
}

}  // namespace tailfuse::cpu::paired
