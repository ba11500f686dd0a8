#include "cpu/contractor.h"

#include "cpu/block_contractor.h"
#include "cpu/direct.h"
#include "cpu/lanewise.h"
#include "cpu/winograd.h"
#include "cpu/winograd_weights.h"

namespace tailfuse::cpu {

std::unique_ptr<Contractor> make_contractor(const TileLayout& layout, const plan::Stage& stage,
                                            const ContractionOperands& operands) {
  if (!stage.contraction.value().winograd.empty())
    return std::make_unique<WinogradContractor>(layout, stage, operands);
  if (stage.has_blocks()) return std::make_unique<BlockContractor>(layout, stage, operands);
  if (stage.contraction->lanes == plan::Lanes::groups)
    return std::make_unique<LanewiseContractor>(layout, stage, operands);
  return std::make_unique<DirectContractor>(layout, stage, operands, operands.packed);
}

void pack_weights(const plan::Stage& stage, ContractionOperands& operands, int threads,
                  WeightStore* frozen, PackedWeights& for_this_call) {
  const plan::Contraction& contraction = stage.contraction.value();
  if (stage.has_blocks()) return;  // It reads the weights where they lie.
  const auto pack = [&] {
    return contraction.winograd.empty() ? operands.packer.pack_all(threads)
                                        : transform_weights(operands.packer, stage, threads);
  };
  if (frozen != nullptr) {
    operands.packed = &frozen->get(operands.packer.identity(), pack);
  } else if (contraction.packs_ahead || contraction.lanes != plan::Lanes::outputs ||
             !contraction.winograd.empty()) {
    for_this_call = pack();
    operands.packed = &for_this_call;
  }
}

}  // namespace tailfuse::cpu
