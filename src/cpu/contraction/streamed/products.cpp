#include "cpu/contraction/streamed/products.h"

#include "base/interruption.h"
#include "cpu/contraction/contractor.h"
#include "cpu/dispatch.h"

namespace tailfuse::cpu::streamed {

static constexpr Index kRowPitch = kPassDepth + kCell;

PlainProducts::PlainProducts(const Kernels& kernels, int levels, Index sweep_depth, BlockOperand& x,
                             BlockOperand& w)
    : kernels_(kernels),
      own_(own_kernels<OwnKernels>(kernels)),
      products_(strassen_products(levels)),
      sweep_depth_(std::min(sweep_depth, x.part_depth())),
      panel_rows_(Index{kernels.panel_slabs} * kCell),
      chunk_(kernels.accumulators / (panel_rows_ / kernels.vector_width)),
      x_(x),
      w_(w) {}

void PlainProducts::multiply(BlockResult& y) {
  const Index rows = x_.part_rows();
  per_column_slab_ = staggered(rows * kCell);
  const Index x_floats = rows * sweep_depth_;
  // A chunk that passes the last column ends in a spare slab.
  const Index product_floats = (w_.part_rows() / kCell + 1) * per_column_slab_;
  w_rows_ = work_.reserve((chunk_ + kCell) * kRowPitch + 2 * x_floats + product_floats);
  x_rows_ = w_rows_ + chunk_ * kRowPitch;
  x_sum_ = x_rows_ + kCell * kRowPitch;
  next_x_sum_ = x_sum_ + x_floats;
  product_ = next_x_sum_ + x_floats;

  Sweep sweep = after({products_.data()});
  prepare_x(sweep);
  sum_x(sweep, {0, rows * sweep.passes()});
  while (sweep.product != nullptr) {
    check_interruption();  // A block may take a second.
    std::swap(x_sum_, next_x_sum_);
    const Sweep next = after(sweep);
    run(sweep, next, y);
    sweep = next;
  }
}

// After the last comes one without a product or a depth.
PlainProducts::Sweep PlainProducts::after(const Sweep& sweep) const {
  const bool finished = sweep.depth.end == x_.part_depth();
  if (finished && sweep.product == &products_.back()) return {};
  const Index first = finished ? 0 : sweep.depth.end;
  return {sweep.product + (finished ? 1 : 0),
          {first, std::min(first + sweep_depth_, x_.part_depth())}};
}

// A chunk of w stays in L1 for a pass, while the panels of x come from L2. Each pass also
// prefetches a share of the next sweep's x, and of the y that finished columns go to, and then
// deals with it.
void PlainProducts::run(const Sweep& sweep, const Sweep& next, BlockResult& y) {
  const StrassenProduct& product = *sweep.product;
  const Index passes = sweep.passes();
  w_sums_.clear();
  for (Index i = 0; i < passes; ++i)
    w_sums_.push_back({{w_, product.w, sweep.pass(i)}, {w_, product.new_w, sweep.pass(i)}});
  prepare_x(next);

  const Index columns = w_.part_rows();
  const Index row_slabs = sweep.depth.end == x_.part_depth() ? x_.part_rows() / kCell : 0;
  const Index all_x = x_.part_rows() * next.passes();
  const Index x_each = ceil_div(all_x, ceil_div(columns, chunk_) * passes);
  const Index y_each = ceil_div(row_slabs * chunk_, kCell * passes);
  Range x_share;
  Range y_share;
  StreamedProduct task;
  for (Index first = 0; first < columns; first += chunk_) {
    for (Index i = 0, column = first; i < chunk_; ++i, ++column)
      task.out[i] = product_ + column / kCell * per_column_slab_ + column % kCell * kCell;
    for (Index pass = 0; pass < passes; ++pass) {
      x_share = {x_share.end, std::min(x_share.end + x_each, all_x)};
      y_share = {y_share.end, std::min(y_share.end + y_each, first / kCell * row_slabs)};
      pieces_.clear();
      list_x(x_share);
      for (Index square = y_share.begin; square < y_share.end; ++square) {
        for (const Part& part : product.y) pieces_.push_back(y.place_of(part, square_at(square)));
      }
      multiply_pass(task, sweep, pass, first);
      sum_x(next, x_share);
      add_to(y, product, y_share);
    }
  }
  add_to(y, product, {y_share.end, columns / kCell * row_slabs});
}

// The calls for the panels share out the prefetching of the next pass's terms, and of the pieces.
void PlainProducts::multiply_pass(StreamedProduct& task, const Sweep& sweep, Index pass,
                                  Index first_column) {
  const Index count = std::min(chunk_, w_.part_rows() - first_column);
  for (Index i = 0; i < count; ++i) {
    task.weights[i] = w_sums_[pass].all.find(first_column + i, w_rows_ + i * kRowPitch);
    if (products_.size() > 1) w_sums_[pass].unmeasured.measure(first_column + i);
  }
  std::fill(&task.weights[count], &task.weights[chunk_], task.weights[0]);
  task.depth = sweep.pass(pass).size();
  task.accumulates = sweep.pass(pass).begin > 0;

  const bool wraps = pass + 1 == length(w_sums_);
  const Sum& next = w_sums_[wraps ? 0 : pass + 1].all;
  const Index rows = std::min(x_.part_rows(), x_.rows());
  const Index calls_per_term =
      std::max<Index>(1, ceil_div(rows, panel_rows_) / std::max(next.terms(), 1));
  task.ahead_per_cell = ceil_div(kCell, calls_per_term);
  auto piece = pieces_.begin();
  for (Index row = 0, term = 0, calls_left = 0; row < rows; row += panel_rows_, --calls_left) {
    task.lanes = static_cast<int>(std::min(panel_rows_, rows - row));
    task.panel =
        x_sum_ + row * sweep.depth.size() + pass * kPassDepth * round_up(task.lanes, kCell);
    task.out_offset = row * kCell;
    if (calls_left == 0) {
      const float* start = next.term(term++, first_column + (wraps ? chunk_ : 0));
      task.ahead = start != nullptr ? start : task.weights[0];
      task.ahead_pitch = start != nullptr ? w_.pitch() : 0;
      calls_left = calls_per_term;
    }
    for (const float*& each : task.pieces)
      each = piece != pieces_.end() ? *piece++ : task.weights[0];
    (takes_dots() ? own_.dot : own_.multiply)(task);
    task.ahead += task.ahead_per_cell * (kPassDepth / kCell);
  }
}

void PlainProducts::prepare_x(const Sweep& sweep) {
  x_sums_.clear();
  for (Index i = 0; i < sweep.passes(); ++i)
    x_sums_.emplace_back(x_, sweep.product->x, sweep.pass(i));
}

// An item is one row over one pass. They are counted by pass, and then by row.
void PlainProducts::list_x(Range items) {
  for (Index item = items.begin; item < items.end; ++item) {
    const Sum& sum = x_sums_[item / x_.part_rows()];
    for (int t = 0; t < sum.terms(); ++t) {
      if (const float* piece = sum.term(t, item % x_.part_rows())) pieces_.push_back(piece);
    }
  }
}

// Each sixteenth row completes a slab, which is transposed into its panel.
void PlainProducts::sum_x(const Sweep& sweep, Range items) {
  for (Index item = items.begin; item < items.end; ++item) {
    const Index pass = item / x_.part_rows();
    const Index row = item % x_.part_rows();
    if (takes_dots()) {
      float* panel = next_x_sum_ + pass * kPassDepth * kCell;
      if (row < x_.rows()) x_sums_[pass].write(row, panel + row * sweep.pass(pass).size());
      continue;
    }
    x_sums_[pass].write(row, x_rows_ + row % kCell * kRowPitch);
    if ((row + 1) % kCell != 0) continue;
    const Index panel = row / panel_rows_ * panel_rows_;
    const Index width = std::min(panel_rows_, x_.part_rows() - panel);
    kernels_.copy({.out = next_x_sum_ + panel * sweep.depth.size() + pass * kPassDepth * width +
                          (row + 1 - kCell - panel),
                   .in = {x_rows_},
                   .outer = {sweep.pass(pass).size(), {width, 1}},
                   .inner = {kCell, {1, kRowPitch}}});
  }
}

// Squares are counted by columns, and then by rows.
Square PlainProducts::square_at(Index number) const {
  const Index row_slabs = x_.part_rows() / kCell;
  return {number % row_slabs, number / row_slabs};
}

void PlainProducts::add_to(BlockResult& y, const StrassenProduct& product, Range squares) const {
  for (Index number = squares.begin; number < squares.end; ++number) {
    const Square square = square_at(number);
    y.add(product, square,
          product_ + square.column * per_column_slab_ + square.row * kSquareFloats);
  }
}

}  // namespace tailfuse::cpu::streamed
