#include "cpu/strassen_block.h"

#include "cpu/row_split.h"

namespace tailfuse::cpu {
namespace {

constexpr Index kRowPitch = kPassDepth + kCell;
constexpr Index kPerXBlock = (kPassDepth + 1) * kCell;
constexpr Index kSquare =
    Index{kCell} * kCell;  // Also what one run of the micro-kernel prefetches.

constexpr Index kRuns = kPassDepth / kCell;
constexpr Index kMostPrefetches = 2 * kRuns + kMostTerms;

// Deals out `count` items evenly over so many turns.
class Shares {
 public:
  Shares(Index count, Index turns) : each_(count / turns), rest_(count % turns), turns_(turns) {}

  Range next() {
    owed_ += rest_;
    const Index extra = owed_ >= turns_ ? 1 : 0;
    owed_ -= extra * turns_;
    return share_ = {share_.end, share_.end + each_ + extra};
  }

 private:
  Index each_;
  Index rest_;
  Index turns_;
  Index owed_ = 0;
  Range share_;
};

}  // namespace

void StrassenBlock::multiply(float* y, std::span<const float> bias) {
  y_ = y;
  bias_ = bias;
  lay_out();
  Pass pass = after({products_.data()});
  sum_x(Sum(x_, pass.product->x, pass.depth), {0, x_.part_rows()}, pass.depth.size());
  sum_w(weight_sums(pass), 0, {0, split_.rows});
  while (pass.product != nullptr) {
    std::swap(x_sum_, next_x_sum_);
    const Pass next = after(pass);
    run(pass, next);
    pass = next;
  }
}

void StrassenBlock::lay_out() {
  const Index rows = x_.part_rows();
  const Index blocks = rows / kCell;
  peaks_.assign(rows * kCell, 0);
  split_ = split_rows(kernels_, w_.part_rows(), panel_blocks_);
  runs_.clear();
  for (Index k = 0; k < kPassDepth; k += kCell)
    runs_.push_back({.input = k * split_.rows, .weights = k * kCell});

  const Index w_floats = split_.rows * kPassDepth;
  x_sum_ = work_.reserve(2 * (blocks * kPerXBlock + w_floats) + kCell * kRowPitch +
                         blocks * staggered(w_.part_rows() * kCell));
  next_x_sum_ = x_sum_ + blocks * kPerXBlock;
  w_sum_ = next_x_sum_ + blocks * kPerXBlock;
  next_w_sum_ = w_sum_ + w_floats;
  x_rows_ = next_w_sum_ + w_floats;
  product_ = x_rows_ + kCell * kRowPitch;
}

// After the last comes one without a product.
StrassenBlock::Pass StrassenBlock::after(const Pass& pass) const {
  const bool finished = pass.depth.end == x_.part_depth();
  if (finished && pass.product == &products_.back()) return {};
  const Index first = finished ? 0 : pass.depth.end;
  return {pass.product + (finished ? 1 : 0),
          {first, std::min(first + kPassDepth, x_.part_depth())}};
}

// Each call of the micro-kernel prefetches a few rows of the next chunk of w, and of the next
// pass's x. They are summed at once: rows a power of two apart would soon push each other out of
// the cache.
void StrassenBlock::run(const Pass& pass, const Pass& next) {
  const bool ends = next.product == nullptr;
  const WeightSums own = weight_sums(pass);
  const WeightSums following = weight_sums(ends ? pass : next);
  const Sum next_x(x_, (ends ? pass : next).product->x, next.depth);
  const Index blocks = x_.part_rows() / kCell;
  const Index panels = ceil_div(blocks, panel_blocks_);
  const Index per_block = staggered(w_.part_rows() * kCell);
  Shares x_shares(ends ? 0 : x_.part_rows(), split_.chunks * panels);

  std::array<const float*, kMostPrefetches> upcoming{};
  constexpr std::array<CellPoint, 2> kOnly{};
  CellProduct product{.points = kOnly.data(),
                      .runs = runs_.data(),
                      .run_count = pass.depth.size() / kCell,
                      .weights_per_block = kPerXBlock,
                      .out_per_block = per_block,
                      .accumulates = pass.depth.begin > 0,
                      .upcoming = upcoming.data()};
  Range columns;
  for (Index chunk = 0; chunk < split_.chunks; ++chunk) {
    std::swap(w_sum_, next_w_sum_);
    columns = {columns.end, columns.end + split_.rows_of(chunk)};
    const bool completes =
        pass.depth.end == x_.part_depth() && columns.end / kCell > columns.begin / kCell;
    const bool last = chunk + 1 == split_.chunks;
    const WeightSums& w = last ? following : own;
    const Index w_first = last ? 0 : columns.end;
    Shares w_shares(last && ends ? 0 : split_.rows_of(last ? 0 : chunk + 1), panels);
    product.input = w_sum_;
    product.split.rows = columns.size();

    for (Index block = 0; block < blocks; block += panel_blocks_) {
      const Range w_share = w_shares.next();
      const Range x_share = x_shares.next();
      product.blocks = static_cast<int>(std::min(panel_blocks_, blocks - block));
      product.weights = x_sum_ + block * kPerXBlock;
      product.out = product_ + block * per_block + columns.begin * kCell;

      const float** end = upcoming.data();
      const auto has_room = [&] { return end < upcoming.data() + kRuns; };
      for (Index i = w_share.begin; i < w_share.end && has_room(); ++i)
        end = w.all.list(w_first + i, end);
      for (Index i = x_share.begin; i < x_share.end && has_room(); ++i) end = next_x.list(i, end);
      for (Index i = 0; i < product.blocks && has_room(); ++i) {
        *end++ = product.out + i * per_block;
        if (!completes) continue;
        for (const plan::Part& part : pass.product->y)
          *end++ = place_of(part, columns.begin / kCell) + (block + i) * kSquare;
      }
      // The other runs ask for the same again, or the products would have pushed it out of L1.
      for (const float* const* again = upcoming.data(); has_room();) *end++ = *again++;

      kernels_.multiply_cells(product);
      sum_w(w, w_first, w_share);
      sum_x(next_x, x_share, next.depth.size());
      for (Index i = 0; completes && i < product.blocks; ++i)
        add_to_y(pass, block + i, columns.begin / kCell);
    }
  }
}

StrassenBlock::WeightSums StrassenBlock::weight_sums(const Pass& pass) const {
  return {.all = {w_, pass.product->w, pass.depth},
          .unmeasured = {w_, pass.product->new_w, pass.depth}};
}

// `rows` count from the first of their chunk.
void StrassenBlock::sum_w(const WeightSums& sums, Index first, Range rows) {
  for (Index i = rows.begin; i < rows.end; ++i) {
    sums.all.write(first + i, next_w_sum_ + i * kCell, split_.rows * kCell);
    sums.unmeasured.measure(first + i);
  }
}

// Rows come in order, and each sixteenth completes a block.
void StrassenBlock::sum_x(const Sum& sum, Range rows, Index depth) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    sum.write(row, x_rows_ + row % kCell * kRowPitch, kCell);
    if ((row + 1) % kCell != 0) continue;
    kernels_.copy({.out = next_x_sum_ + row / kCell * kPerXBlock,
                   .in = {x_rows_},
                   .outer = {depth, {kCell, 1}},
                   .inner = {kCell, {1, kRowPitch}}});
  }
}

float* StrassenBlock::place_of(const plan::Part& part, Index block) const {
  const Index column = part.column * w_.part_rows() + block * kCell;
  return y_ + column * x_.padded_rows() + part.row * x_.part_rows() * kCell;
}

// One square of 16 by 16.
void StrassenBlock::add_to_y(const Pass& pass, Index row_block, Index column_block) {
  alignas(64) std::array<float, kSquare> turned;
  kernels_.copy(
      {.out = turned.data(),
       .in = {product_ + row_block * staggered(w_.part_rows() * kCell) + column_block * kSquare},
       .outer = {kCell, {kCell, 1}},
       .inner = {kCell, {1, kCell}}});
  kernels_.raise_peaks(&peaks_[row_block * kSquare], turned.data(), kCell);
  for (const plan::Part& part : pass.product->y) {
    float* y = place_of(part, column_block) + row_block * kSquare;
    const std::array<Term, 2> terms = {Term{turned.data(), part.sign}, Term{y, 1}};
    kernels_.combine(y, kCell, terms.data(), part.is_first ? 1 : 2, kCell);
    const Index column = part.column * w_.part_rows() + column_block * kCell;
    if (!part.is_last || column >= length(bias_)) continue;
    kernels_.map[static_cast<int>(ir::Op::add)](
        {.out = y, .in = {y, &bias_[column]}, .inner = {kCell, {kCell, kCell}}});
  }
}

float StrassenBlock::peak(Range rows) const {
  EnergyRange range;
  for (Index row = rows.begin; row < rows.end; ++row) {
    for (int lane = 0; lane < kCell; ++lane) range.add(peaks_[row % x_.part_rows() * kCell + lane]);
  }
  return range.most();
}

}  // namespace tailfuse::cpu
