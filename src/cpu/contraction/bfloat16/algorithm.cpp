// Products of bfloat16 numbers, summed in float32, for the layers whose operands may be rounded so.
#include "base/cpu_info.h"
#include "cpu/contraction/bfloat16/methods.h"
#include "cpu/dispatch.h"

namespace tailfuse::cpu::bfloat16 {
namespace {

Methods offer_with(const Bfloat16Unit* unit, const Schedule& plan, const Stage& stage) {
  const Contraction& layer = stage.layer();
  if (unit == nullptr || layer.precision != Dtype::bfloat16 ||
      (layer.groups > 1 && layer.group_channels < kCell / 2) || !unit->is_granted())
    return {};
  const Id weights = plan.graph[stage.steps[0].node].operands[1];
  if (!layer.is_linear || plan.placements[weights].strides[1] != 1)
    return {packed_method(*unit, layer)};
  // A packed copy of frozen weights would double their memory.
  if (layer.frozen && layer.weights == Dtype::bfloat16 && layer.has_large_weights())
    return {in_place_method(*unit)};
  return {in_place_method(*unit), packed_method(*unit, layer)};
}

}  // namespace

void find_units(const Kernels& kernels, Machine& machine) {
  const OwnKernels& own = own_kernels<OwnKernels>(kernels);
  if (cpu_info().bf16_dots) machine.bf16_dots = own.dots;
  if (cpu_info().amx) machine.amx = own.tiles;
}

Methods offer_dots(const Schedule& plan, const Stage& stage) {
  return offer_with(plan.machine.bf16_dots, plan, stage);
}

// These kernels have run only on a model of the instructions.
Methods offer_tiles(const Schedule& plan, const Stage& stage) {
  return plan.policy.use("amx") == Use::wherever_possible
             ? offer_with(plan.machine.amx, plan, stage)
             : Methods{};
}

}  // namespace tailfuse::cpu::bfloat16
