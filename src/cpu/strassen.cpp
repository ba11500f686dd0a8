#include "cpu/strassen.h"

#include "cpu/row_split.h"

namespace tailfuse::cpu {
namespace {

// Each level multiplies the variance of the error by six, at worst.
constexpr double kGrowthPerLevel = 2.45;
// Energies miss sums whose terms mostly share a sign, so the products themselves are watched too.
constexpr float kLargestProduct = 32;
constexpr Index kRowPitch = kPassDepth + kCell;
constexpr Index kPanelFloats = kPassDepth * kCell;

}  // namespace

StrassenContractor::StrassenContractor(const TileLayout& layout, const plan::Stage& stage,
                                       const ContractionOperands& operands)
    : layout_(layout),
      stage_(stage),
      contraction_(stage.contraction.value()),
      operands_(operands),
      products_(plan::strassen_products(contraction_.strassen_levels)),
      most_energy_product_(most_energy_product(
          contraction_.depth, std::pow(kGrowthPerLevel, contraction_.strassen_levels))),
      direct_(layout, stage, operands, nullptr),
      x_(layout.kernels(), contraction_.strassen_levels, contraction_.depth),
      w_(layout.kernels(), contraction_.strassen_levels, contraction_.depth) {}

void StrassenContractor::fill(const Tile& tile) {
  Box box{};
  for (int axis = 0; axis < layout_.rank(); ++axis) {
    const Index extent = stage_.tile[axis] * stage_.task[axis];
    const Index first = tile.box[axis].begin / extent * extent;
    box[axis] = {first, std::min(first + extent, stage_.domain[axis])};
  }
  if (box != block_.box) {
    start_block(box);
    if (looks_hopeless()) {
      ++operands_.tables.guard_trips;
      block_ = layout_.make(box, {}, block_cells_);
      direct_.fill(block_);
    } else {
      multiply_block();
      repair();
    }
  }
  layout_.copy(tile, block_, tile.box);
}

void StrassenContractor::start_block(const Box& box) {
  const int lane = layout_.lane_axis();
  block_ = {.box = box};
  std::vector<const float*> rows = {operands_.input.data};
  for (int axis = lane - 1; axis >= 0; --axis) {
    block_.stride[axis] = Index{length(rows)} * kCell;
    std::vector<const float*> more;
    for (Index i = box[axis].begin; i < box[axis].end; ++i) {
      for (const float* row : rows) more.push_back(row + i * (*operands_.input.strides)[axis]);
    }
    rows = std::move(more);
  }

  x_.reset(std::move(rows), 1);
  x_.measure_all();

  const Tensor w = operands_.packer.weights();
  std::vector<const float*> columns;
  for (Index i = box[lane].begin; i < box[lane].end; ++i)
    columns.push_back(w.data + i * w.strides->front());
  w_.reset(std::move(columns), kCell);
}

// Going by the first row of the weights, most rows of x are going to fail.
bool StrassenContractor::looks_hopeless() {
  const Tensor w = operands_.packer.weights();
  const float energy = layout_.kernels().energy(
      w.data + block_.box[layout_.lane_axis()].begin * w.strides->front(), contraction_.depth);
  Index failures = 0;
  for (Index row = 0; row < x_.part_rows(); ++row) {
    if (!(x_.mixed_energy({row, row + 1}) * energy <= most_energy_product_)) ++failures;
  }
  return 2 * failures > x_.part_rows();
}

void StrassenContractor::multiply_block() {
  const Index parts = Index{1} << contraction_.strassen_levels;
  const Index per_block = parts * x_.part_rows() * kCell;
  block_.stride[layout_.lane_axis()] = per_block;
  block_.data = block_cells_.reserve(parts * w_.part_rows() / kCell * per_block);
  peaks_.assign(x_.part_rows() * kCell, 0);

  split_ = split_rows(layout_.kernels(), x_.part_rows(), contraction_.blocks_at_once);
  x_places_.clear();
  for (Index chunk = 0; chunk < split_.chunks; ++chunk) {
    for (Index i = 0; i < split_.rows_of(chunk); ++i)
      x_places_.push_back(chunk * split_.rows * kPassDepth + i * kCell);
  }
  runs_.clear();
  for (Index k = 0; k < kPassDepth; k += kCell)
    runs_.push_back({.input = k * split_.rows, .weights = k * kCell});
  const Index x_floats = split_.chunks * split_.rows * kPassDepth;
  const Index blocks = contraction_.blocks_at_once;
  x_sum_ = work_.reserve(2 * x_floats + blocks * (kCell * kRowPitch + kPanelFloats) +
                         x_.part_rows() * w_.part_rows());
  next_x_sum_ = x_sum_ + x_floats;
  next_w_rows_ = next_x_sum_ + x_floats;
  w_sum_ = next_w_rows_ + blocks * kCell * kRowPitch;
  product_ = w_sum_ + blocks * kPanelFloats;

  Pass pass = after({});
  const Sums first = sums_for(pass, pass);
  sum_x(first, {0, x_.part_rows()});
  sum_w(first, {0, pass.blocks.size() * kCell});
  for (; pass.product < length(products_); pass = after(pass)) {
    if (pass.blocks.begin == 0) std::swap(x_sum_, next_x_sum_);
    for (Index block = 0; block < pass.blocks.size(); ++block) {
      layout_.kernels().copy({.out = w_sum_ + block * kPanelFloats,
                              .in = {next_w_rows_ + block * kCell * kRowPitch},
                              .outer = {pass.depth.size(), {kCell, 1}},
                              .inner = {kCell, {1, kRowPitch}}});
    }
    multiply(pass);
  }
}

StrassenContractor::Pass StrassenContractor::after(Pass pass) const {
  const Index blocks = w_.part_rows() / kCell;
  if (pass.blocks.end == blocks || pass.depth.empty()) {
    if (pass.depth.end == x_.part_depth()) pass = {.product = pass.product + 1};
    pass.depth = {pass.depth.end, std::min(pass.depth.end + kPassDepth, x_.part_depth())};
    pass.blocks = {};
  }
  pass.blocks = {pass.blocks.end, std::min(pass.blocks.end + contraction_.blocks_at_once, blocks)};
  return pass;
}

StrassenContractor::Sums StrassenContractor::sums_for(const Pass& x, const Pass& w) {
  const auto product = [&](const Pass& pass) {
    return &products_[pass.product % length(products_)];
  };
  return {.x = {x_, product(x)->x, x.depth},
          .w = {w_, product(w)->w, w.depth},
          .new_w = {w_, product(w)->new_w, w.depth},
          .first_w_row = w.blocks.begin * kCell};
}

void StrassenContractor::sum_x(const Sums& sums, Range rows) {
  for (Index row = rows.begin; row < rows.end; ++row)
    sums.x.write(row, next_x_sum_ + x_places_[row], split_.rows * kCell);
}

void StrassenContractor::sum_w(const Sums& sums, Range rows) {
  for (Index i = rows.begin; i < rows.end; ++i) {
    sums.w.write(sums.first_w_row + i, next_w_rows_ + i * kRowPitch, kCell);
    sums.new_w.measure(sums.first_w_row + i);
  }
}

// The operands come from memory several times over. To hide that, each chunk of rows prefetches a
// share of what later passes need, and sums it while it is near.
void StrassenContractor::multiply(const Pass& pass) {
  const Index blocks = w_.part_rows() / kCell;
  const Pass next_w = after(pass);
  const Pass next_x = after({pass.product, pass.depth, {0, blocks}});
  const Sums sums = sums_for(next_x, next_w);
  const Index w_count = next_w.product < length(products_) ? next_w.blocks.size() * kCell : 0;
  const Index x_count = next_x.product < length(products_) ? x_.part_rows() : 0;
  const Range x_rows = {x_count * pass.blocks.begin / blocks, x_count * pass.blocks.end / blocks};
  const auto share = [&](Index count, Index chunks) { return count * chunks / split_.chunks; };
  upcoming_.resize((w_count + x_rows.size() + 2 * pass.blocks.size()) * kMostTerms +
                   kPassDepth / kCell);
  const Index per_block = x_.part_rows() * kCell;
  const bool finishes = pass.depth.end == x_.part_depth();

  constexpr std::array<CellPoint, 2> kOnly{};
  CellProduct product{.weights = w_sum_,
                      .points = kOnly.data(),
                      .runs = runs_.data(),
                      .run_count = pass.depth.size() / kCell,
                      .blocks = static_cast<int>(pass.blocks.size()),
                      .weights_per_block = kPanelFloats,
                      .out_per_block = per_block,
                      .accumulates = pass.depth.begin > 0};
  product.upcoming = upcoming_.data();
  Range rows;
  for (Index chunk = 0; chunk < split_.chunks; ++chunk) {
    rows = {rows.end, rows.end + split_.rows_of(chunk)};
    const Range w_share = {share(w_count, chunk), share(w_count, chunk + 1)};
    // From the last chunk back, so that the two shares are not both rounded up at once.
    const Range x_share = {x_rows.begin + share(x_rows.size(), split_.chunks - chunk - 1),
                           x_rows.begin + share(x_rows.size(), split_.chunks - chunk)};
    product.input = x_sum_ + x_places_[rows.begin];
    product.out = product_ + pass.blocks.begin * per_block + rows.begin * kCell;
    product.split.rows = rows.size();

    const float** end = upcoming_.data();
    for (Index i = w_share.begin; i < w_share.end; ++i)
      end = sums.w.list(sums.first_w_row + i, end);
    for (Index row = x_share.begin; row < x_share.end; ++row) end = sums.x.list(row, end);
    for (Index block = pass.blocks.begin; block < pass.blocks.end; ++block) {
      *end++ = product_ + block * per_block + rows.begin * kCell;
      if (!finishes) continue;
      for (const plan::Part& part : products_[pass.product].y)
        *end++ = place_of(part, block, rows.begin);
    }
    std::fill_n(end, kPassDepth / kCell, w_sum_);

    layout_.kernels().multiply_cells(product);
    sum_w(sums, w_share);
    sum_x(sums, x_share);
    if (finishes) add_to_block(pass, rows);
  }
}

float* StrassenContractor::place_of(const plan::Part& part, Index block, Index row) const {
  return block_.data + (part.row * x_.part_rows() + row) * kCell +
         (part.column * w_.part_rows() / kCell + block) * block_.stride[layout_.lane_axis()];
}

void StrassenContractor::add_to_block(const Pass& pass, Range rows) {
  const Kernels& kernels = layout_.kernels();
  for (Index block = pass.blocks.begin; block < pass.blocks.end; ++block) {
    const float* product = product_ + (block * x_.part_rows() + rows.begin) * kCell;
    kernels.raise_peaks(peaks_.data() + rows.begin * kCell, product, rows.size());
    for (const plan::Part& part : products_[pass.product].y) {
      float* y = place_of(part, block, rows.begin);
      const std::array<Term, 2> terms = {Term{product, part.sign}, Term{y, 1}};
      kernels.combine(y, kCell, terms.data(), part.is_first ? 1 : 2, rows.size());
      const Index channel =
          block_.box[layout_.lane_axis()].begin + part.column * w_.part_rows() + block * kCell;
      if (!part.is_last || channel >= length(operands_.bias)) continue;
      kernels.map[static_cast<int>(ir::Op::add)](
          {.out = y, .in = {y, &operands_.bias[channel]}, .inner = {rows.size(), {kCell, kCell}}});
    }
  }
}

// Computes again, directly, the pieces of the block that fail the guard. Smaller pieces would spend
// their time on packing weights.
void StrassenContractor::repair() {
  Shape counts(layout_.rank());
  for (int axis = 0; axis < layout_.rank(); ++axis) counts[axis] = block_.box[axis].size();
  const Shape piece = plan::matrix_box(counts, 64, 256);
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
    ++operands_.tables.guard_trips;
    direct_.fill_part(block_, box);
  } while (advance(index, counts));
}

// A piece's rows follow each other in the block.
bool StrassenContractor::piece_passes(const Box& box) const {
  const int lane = layout_.lane_axis();
  Index first = 0;
  Index count = 1;
  for (int axis = 0; axis < lane; ++axis) {
    first += (box[axis].begin - block_.box[axis].begin) * block_.stride[axis] / kCell;
    count *= box[axis].size();
  }
  EnergyRange peak;
  for (Index row = first; row < first + count; ++row) {
    const float* cell = peaks_.data() + row % x_.part_rows() * kCell;
    for (int i = 0; i < kCell; ++i) peak.add(cell[i]);
  }
  const Index origin = block_.box[lane].begin;
  return peak.most() <= kLargestProduct &&
         x_.mixed_energy({first, first + count}) *
                 w_.mixed_energy({box[lane].begin - origin, box[lane].end - origin}) <=
             most_energy_product_;
}

}  // namespace tailfuse::cpu
