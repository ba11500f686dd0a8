// Fills tiles with a linear layer's or a convolution's output, by whichever algorithm was planned.
#pragma once

#include <atomic>

#include "cpu/accuracy.h"
#include "cpu/phases.h"
#include "cpu/reader.h"
#include "cpu/weights.h"

namespace tailfuse::cpu {

// What the threads of one call share.
struct ContractionOperands {
  const HeadOperands& input;
  WeightPacker packer;
  std::vector<float> bias;  // Padded to whole blocks.
  Tensor addend;            // Of the plan's Finish.
  PhaseTable& phases;
  // For the planned algorithm. Null where each tile packs its own.
  const PackedWeights* packed = nullptr;
  // For tiles that fail Winograd's guard, packed by the first of them.
  mutable std::once_flag fallback_once{};
  mutable PackedWeights fallback{};
  mutable SizeLimit limit{};
  mutable std::atomic<Index> guard_trips = 0;
};

inline Clamp clamp_of(const plan::Finish& finish) {
  return {finish.clamps, finish.low, finish.high};
}

// One thread's part.
class Contractor {
 public:
  virtual ~Contractor() = default;

  // `tile` is dense, or has the strides that the plan writes through to.
  virtual void fill(const Tile& tile) = 0;
};

std::unique_ptr<Contractor> make_contractor(const TileLayout& layout, const plan::Stage& stage,
                                            const ContractionOperands& operands);

// Sets `operands.packed`, to weights in `frozen` if that is given and otherwise in `for_this_call`.
void pack_weights(const plan::Stage& stage, ContractionOperands& operands, int threads,
                  WeightStore* frozen, PackedWeights& for_this_call);

}  // namespace tailfuse::cpu
