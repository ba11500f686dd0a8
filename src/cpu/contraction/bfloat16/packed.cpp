// The direct method on couples: each operand is packed as usual, and then rounded to half its size.
#include <utility>

#include "base/cpu_info.h"
#include "base/parallel.h"
#include "cpu/contraction/bfloat16/methods.h"
#include "cpu/contraction/direct/broadcasting.h"
#include "cpu/contraction/direct/contractor.h"

namespace tailfuse::cpu::bfloat16 {
namespace {

Index coupled_panel_floats(const Contraction& layer) {
  return layer.taps * ceil_div(layer.depth_step, 2) * kCell;
}

// As [tap][couple][16].
void pack_couples(const Bfloat16Unit& unit, const Contraction& layer, const WeightPacker& packer,
                  Index slab, Index depth_step, Scratch& spare, float* panel) {
  float* const floats = spare.reserve(packer.panel_floats());
  packer.pack_panel(slab, depth_step, floats);
  const Index depth = std::min(layer.depth_step, layer.depth - depth_step * layer.depth_step);
  for (Index tap = 0; tap < layer.taps; ++tap) {
    unit.couple_cells(panel + tap * ceil_div(layer.depth_step, 2) * kCell,
                      floats + tap * layer.depth_step * kCell, depth);
  }
}

class CoupleContractor final : public direct::DirectContractor {
 public:
  CoupleContractor(const Bfloat16Unit& unit, const TileLayout& layout, const Stage& stage,
                   const ContractionOperands& operands)
      : DirectContractor(layout, stage, operands, operands.packed), unit_(unit) {
    multiply_ = unit.multiply;
    panel_slabs_ = kPanelRows / kCell;
    panel_floats_ = coupled_panel_floats(contraction_);
  }

 private:
  const float* pack_input(Range channels) override {
    Box box = phases_.input_box();
    box[layout_.lane_axis()] = channels;
    const auto [strides, floats] =
        layout_.packed_positions(box, ceil_div(contraction_.depth_step, 2));
    float* const packed = input_.reserve(floats + kCell);
    if (floats > 0 && std::exchange(packed_box_, box) != box) round_box(box, 1, packed, strides);
    return packed;
  }

  // Its floats pass through a buffer that stays in the near caches.
  void round_box(Box box, int level, float* to, const Strides& strides) {
    const Index most = cpu_info().l1_bytes / Index{sizeof(float)};
    const Index channels = box[layout_.lane_axis()].size();
    const auto [dense, floats] = layout_.packed_positions(box, channels);
    if (floats <= most || level == layout_.rank()) {
      float* const plain = floats_.reserve(floats + kLineTerms);
      reader_.read(box, plain, dense);
      return unit_.round_rows(
          {to, ceil_div(contraction_.depth_step, 2), plain, channels, floats / channels, channels});
    }
    const int axis = layout_.axis_at(level);
    const Range all = box[axis];
    const Index each =
        ceil_div(all.size(), ceil_div(all.size(), std::max<Index>(most / dense[axis], 1)));
    for (Index first = all.begin; first < all.end; first += each, to += each * strides[axis]) {
      box[axis] = {first, std::min(first + each, all.end)};
      round_box(box, level + 1, to, strides);
    }
  }

  void pack_panel(Index slab, Index depth_step, float* panel) override {
    pack_couples(unit_, contraction_, operands_.packer, slab, depth_step, floats_, panel);
  }

  const Bfloat16Unit& unit_;
  Scratch floats_;
};

class Packed final : public direct::Broadcasting {
 public:
  Packed(const Bfloat16Unit& unit, const Contraction& layer) : Broadcasting(layer), unit_(unit) {
    channels_per_term = 2;
    reads_in_place = false;
    rounds_by_tile = unit.groups_terms;  // The tile decides which taps make a run.
  }

  std::string describe(const Stage& stage) const override {
    return concat(unit_.name, ", ", Broadcasting::describe(stage));
  }

  PackedWeights pack(const Stage& stage, const WeightPacker& packer, int threads) const override {
    const Index each = coupled_panel_floats(stage.layer());
    const Index steps = packer.depth_steps();
    Buffer packed = allocate(packer.slabs() * steps * each);
    std::vector<Scratch> spares(threads);
    parallel_for(packer.slabs(), packer.worth_sharing() ? threads : 1, [&](Index slab, int worker) {
      for (Index i = 0; i < steps; ++i)
        pack_couples(unit_, stage.layer(), packer, slab, i, spares[worker],
                     packed.get() + (slab * steps + i) * each);
    });
    return {.data = std::move(packed)};
  }

  std::unique_ptr<Contractor> contractor(const TileLayout& layout, const Stage& stage,
                                         const ContractionOperands& operands) const override {
    return std::make_unique<CoupleContractor>(unit_, layout, stage, operands);
  }

 private:
  double product_cycles(const Stage& stage, const Work& work,
                        const Machine& machine) const override {
    return machine.dot_cycles() * Broadcasting::product_cycles(stage, work, machine);
  }

  const Bfloat16Unit& unit_;
};

}  // namespace

std::shared_ptr<const Method> packed_method(const Bfloat16Unit& unit, const Contraction& layer) {
  return std::make_shared<Packed>(unit, layer);
}

}  // namespace tailfuse::cpu::bfloat16
