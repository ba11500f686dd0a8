// Fills tiles with a linear layer's or a convolution's output, by whichever method was planned.
#pragma once

#include <atomic>

#include "cpu/accuracy/energy.h"
#include "cpu/contraction/phases.h"
#include "cpu/contraction/weights.h"
#include "cpu/tile/reader.h"

namespace tailfuse::cpu {

// What the threads of one call share.
struct ContractionOperands {
  ContractionOperands(const IntakeOperands& intake, const WeightPacker& weights, PhaseTable& table)
      : input(intake), packer(weights), phases(table) {}

  const IntakeOperands& input;
  const WeightPacker& packer;
  PhaseTable& phases;
  std::span<const float> bias;  // Padded to whole slabs.
  Tensor addend;                // Of the plan's Finish.
  // For the planned method. Null where each tile packs its own.
  const PackedWeights* packed = nullptr;
  // For tiles that fail a screen, packed by the first of them.
  mutable std::once_flag fallback_once{};
  mutable PackedWeights fallback{};
  mutable SizeLimit limit{};
  mutable std::atomic<Index> screened_out = 0;
};

// Even chunks keep the FMA units busy, where a short last one would not.
inline RowSplit split_rows(Index rows, Index most) {
  const Index chunks = ceil_div(rows, most);
  const Index size = ceil_div(rows, chunks);
  return {.chunks = chunks, .rows = size, .longer = rows - chunks * (size - 1)};
}

inline Index first_row(RowSplit split, Index chunk) {
  return chunk * (split.rows - 1) + std::min(chunk, split.longer);
}

// Where each row starts that has these indices along a tensor's first axes, in row-major order.
inline void list_rows(std::span<const Range> indices, const Shape& strides,
                      std::vector<Index>& rows) {
  rows.assign(1, 0);
  for (int axis = length(indices) - 1; axis >= 0; --axis) {
    const Index inner = length(rows);
    rows.resize(inner * indices[axis].size());
    for (Index i = indices[axis].size() - 1; i >= 0; --i) {
      const Index offset = (indices[axis].begin + i) * strides[axis];
      for (Index row = 0; row < inner; ++row) rows[i * inner + row] = rows[row] + offset;
    }
  }
}

// One thread's part.
class Contractor {
 public:
  Contractor(const TileLayout& layout, const Stage& stage, const ContractionOperands& operands)
      : layout_(layout), stage_(stage), contraction_(stage.layer()), operands_(operands) {}
  virtual ~Contractor() = default;

  // `tile` is dense, or has the strides that the plan writes through to.
  virtual void fill(const Tile& tile) = 0;
  // For a method that `pools`: fills the tile of the stage's second step, which reads `box`. If it
  // declines, both steps must run as usual.
  virtual bool fill_pooled(const Tile&, const Box&) { return false; }
  // Forgets all data and scratch, for another call with other operands at the same place.
  virtual void restart() = 0;

 protected:
  // One for each input channel. There are none unless the method has to apply them.
  std::span<const float> gates() const {
    if (!contraction_.is_gated || contraction_.in_place.empty()) return {};
    const auto& operands = operands_.input.maps[0].operands;
    return operands[operands[0].values.empty() ? 1 : 0].values;
  }

  TileLayout layout_;
  const Stage& stage_;
  const Contraction& contraction_;
  const ContractionOperands& operands_;
};

}  // namespace tailfuse::cpu
