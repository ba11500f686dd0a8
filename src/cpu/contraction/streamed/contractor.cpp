#include "cpu/contraction/streamed/contractor.h"

#include <cfloat>

#include "cpu/contraction/streamed/in_pairs.h"
#include "cpu/contraction/streamed/products.h"
#include "cpu/schedule/passes.h"

namespace tailfuse::cpu::streamed {
namespace {

// Energies miss sums whose terms mostly share a sign, so the products themselves are watched too.
// Their errors do not grow with the levels.
double size_per_product(const Stage& stage) {
  constexpr double kErrorPerProduct = 1.8e-7;
  const double error = stage.method().error;
  return error > 0 ? kErrorPerProduct / error : 0;
}

}  // namespace

BlockContractor::BlockContractor(const TileLayout& layout, const Stage& stage,
                                 const ContractionOperands& operands, int levels, bool pairs)
    : Contractor(layout, stage, operands),
      mixes_(levels > 0),
      size_per_product_(size_per_product(stage)),
      direct_(layout, stage, operands, nullptr),
      x_(layout.kernels(), levels, contraction_.depth),
      w_(layout.kernels(), levels, contraction_.depth),
      result_(layout.kernels(), mixes_, x_, w_) {
  if (pairs) {
    products_ = std::make_unique<PairedProducts>(layout.kernels(), levels, x_, w_);
  } else {
    products_ =
        std::make_unique<PlainProducts>(layout.kernels(), levels, contraction_.loops.depth, x_, w_);
  }
}

void BlockContractor::fill(const Tile& tile) {
  Box box{};
  for (int axis = 0; axis < layout_.rank(); ++axis) {
    const Index extent = stage_.tile[axis] * stage_.task[axis];
    const Index first = tile.box[axis].begin / extent * extent;
    box[axis] = {first, std::min(first + extent, stage_.domain[axis])};
  }
  if (box != block_.box) compute_block(box);
  layout_.copy(tile, block_, tile.box);
}

void BlockContractor::compute_block(const Box& box) {
  const int lane = layout_.lane_axis();
  block_ = {.box = box};
  find_rows();
  if (mixes_) x_.measure_all();
  if (mixes_ && looks_hopeless()) {
    ++operands_.screened_out;
    block_ = layout_.make(box, {}, block_cells_);
    return direct_.fill(block_);
  }
  block_.stride[lane] = x_.padded_rows() * kCell;
  block_.data = block_cells_.reserve(x_.padded_rows() * w_.padded_rows());
  result_.start(block_.data, std::span(operands_.bias).subspan(box[lane].begin));
  products_->multiply(result_);
  if (mixes_) repair();
}

void BlockContractor::find_rows() {
  const int lane = layout_.lane_axis();
  const Box& box = block_.box;
  Index count = 1;
  for (int axis = lane - 1; axis >= 0; count *= box[axis--].size())
    block_.stride[axis] = count * kCell;
  x_.reset(operands_.input.source, std::span(box).first(lane));
  w_.reset(operands_.packer.weights(), std::span(box).subspan(lane, 1));
}

// Going by the first row of the weights, most rows of x are going to fail.
bool BlockContractor::looks_hopeless() const {
  const Tensor w = operands_.packer.weights();
  const float energy = energy_of(
      layout_.kernels(), w.data + block_.box[layout_.lane_axis()].begin * w.strides->front(),
      contraction_.depth);
  const Index rows = std::min(x_.part_rows(), x_.rows());
  Index failures = 0;
  for (Index row = 0; row < rows; ++row) {
    if (!(size_of(double{x_.mixed_energy({row, row + 1})} * energy) <= operands_.limit.most()))
      ++failures;
  }
  return 2 * failures > rows;
}

// Computes again, directly, the pieces of the block that fail the screen. Smaller pieces would
// spend their time on packing weights.
void BlockContractor::repair() {
  Shape counts(layout_.rank());
  for (int axis = 0; axis < layout_.rank(); ++axis) counts[axis] = block_.box[axis].size();
  const Axes piece = matrix_box(counts, 64, 256);
  for (int axis = 0; axis < layout_.rank(); ++axis)
    counts[axis] = ceil_div(counts[axis], piece[axis]);
  Shape index(layout_.rank(), 0);
  do {
    Box box{};
    for (int axis = 0; axis < layout_.rank(); ++axis) {
      const Index first = block_.box[axis].begin + index[axis] * piece[axis];
      box[axis] = {first, std::min(first + piece[axis], block_.box[axis].end)};
    }
    if (piece_passes(box)) continue;
    ++operands_.screened_out;
    direct_.fill_part(block_, box);
  } while (advance(index, counts));
}

// A piece's rows follow each other in the block.
bool BlockContractor::piece_passes(const Box& box) const {
  const int lane = layout_.lane_axis();
  Index first = 0;
  Index count = 1;
  for (int axis = 0; axis < lane; ++axis) {
    first += (box[axis].begin - block_.box[axis].begin) * block_.stride[axis] / kCell;
    count *= box[axis].size();
  }
  const Index origin = block_.box[lane].begin;
  const double by_peak = size_per_product_ * result_.peak({first, first + count});
  const double by_energy =
      size_of(double{x_.mixed_energy({first, first + count})} *
              w_.mixed_energy({box[lane].begin - origin, box[lane].end - origin}));
  const double most = std::min(operands_.limit.most(), double{FLT_MAX});
  const bool passes = by_peak <= most && by_energy <= most;  // Not if one is NaN.
  if (!passes) return false;
  operands_.limit.record(std::max(by_peak, by_energy));
  return true;
}

}  // namespace tailfuse::cpu::streamed
