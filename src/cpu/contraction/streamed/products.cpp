#include "cpu/contraction/streamed/products.h"

#include "base/cpu_info.h"
#include "base/interruption.h"
#include "cpu/contraction/contractor.h"
#include "cpu/dispatch.h"

namespace tailfuse::cpu::streamed {
namespace {

constexpr Index kRowPitch = kPassDepth + kCell;
constexpr Index kPairSlab = paired::kSlabHead + kPassDepth * kCell;
// So many rows of w share a panel of x, while that is in the near caches. They are whole groups.
constexpr Index kPairedChunk = 20;
constexpr Index kChunkForStreamedX = 160;
constexpr Index kSquare = Index{kCell} * kCell;

}  // namespace

BlockProducts::BlockProducts(const Kernels& kernels, int levels, bool pairs, Index sweep_depth,
                             BlockOperand& x, BlockOperand& w)
    : kernels_(kernels),
      own_(own_kernels<OwnKernels>(kernels)),
      pairs_(pairs ? &own_kernels<paired::OwnKernels>(kernels) : nullptr),
      products_(strassen_products(levels)),
      sweep_depth_(std::min(sweep_depth, x.part_depth())),
      panel_rows_((pairs ? paired::slabs_at_once(kernels.vector_width) : kernels.panel_slabs) *
                  kCell),
      x_(x),
      w_(w) {}

void BlockProducts::multiply(float* y, std::span<const float> bias) {
  y_ = y;
  bias_ = bias;
  const Index rows = x_.part_rows();
  peaks_.assign(rows * kCell, 0);
  const bool pairs = pairs_ != nullptr;
  streams_x_ = pairs && streams_x(rows, cpu_info().l2_bytes);
  chunk_ = streams_x_ ? kChunkForStreamedX
           : pairs    ? kPairedChunk
                      : kernels_.accumulators / (panel_rows_ / kernels_.vector_width);
  per_column_slab_ = pairs ? kSquare : staggered(rows * kCell);
  per_row_slab_ = pairs ? staggered(w_.part_rows() * kCell) : kSquare;
  const Index x_floats =
      pairs ? pair_slab(0, ceil_div(sweep_depth_, kPassDepth)) : rows * sweep_depth_;
  // A chunk that passes the last column ends in a spare slab.
  const Index product_floats =
      pairs ? rows / kCell * per_row_slab_ : (w_.part_rows() / kCell + 1) * per_column_slab_;
  w_rows_ = work_.reserve((2 * chunk_ + kCell) * kRowPitch + 2 * x_floats + product_floats);
  w_cells_ = w_rows_ + chunk_ * kRowPitch;
  x_rows_ = w_cells_ + chunk_ * kRowPitch;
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
    run(sweep, next);
    sweep = next;
  }
}

// After the last comes one without a product or a depth.
BlockProducts::Sweep BlockProducts::after(const Sweep& sweep) const {
  const bool finished = sweep.depth.end == x_.part_depth();
  if (finished && sweep.product == &products_.back()) return {};
  const Index first = finished ? 0 : sweep.depth.end;
  return {sweep.product + (finished ? 1 : 0),
          {first, std::min(first + sweep_depth_, x_.part_depth())}};
}

// A chunk of w stays in L1 for a pass, while the panels of x come from L2. Each pass also
// prefetches a share of the next sweep's x, and of the y that finished columns go to, and then
// deals with it.
void BlockProducts::run(const Sweep& sweep, const Sweep& next) {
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
    for (Index i = 0, column = first; pairs_ == nullptr && i < chunk_; ++i, ++column)
      task.out[i] = product_ + column / kCell * per_column_slab_ + column % kCell * kCell;
    for (Index pass = 0; pass < passes; ++pass) {
      x_share = {x_share.end, std::min(x_share.end + x_each, all_x)};
      y_share = {y_share.end, std::min(y_share.end + y_each, first / kCell * row_slabs)};
      pieces_.clear();
      list_x(x_share);
      for (Index square = y_share.begin; square < y_share.end; ++square) {
        for (const Part& part : product.y) pieces_.push_back(place_of(part, square));
      }
      if (pairs_ != nullptr) {
        multiply_pairs(sweep, pass, first);
      } else {
        multiply_pass(task, sweep, pass, first);
      }
      sum_x(next, x_share);
      add_to_y(product, y_share);
    }
  }
  add_to_y(product, {y_share.end, columns / kCell * row_slabs});
}

// The calls for the panels share out the prefetching of the next pass's terms, and of the pieces.
void BlockProducts::multiply_pass(StreamedProduct& task, const Sweep& sweep, Index pass,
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

// The sums of w are the micro-kernel's rows, and those of x its columns.
void BlockProducts::multiply_pairs(const Sweep& sweep, Index pass, Index first_column) {
  const RowSplit split = split_rows(std::min(chunk_, w_.part_rows() - first_column), group_);
  const Range depth = sweep.pass(pass);
  equalise_w(w_sums_[pass], first_column, split, depth.size());

  const Index slabs = x_.part_rows() / kCell;
  const Index at_once = panel_rows_ / kCell;
  const paired::CellRows<float> rows = w_group(0);
  for (Index slab = 0; slab < slabs; slab += at_once) {
    list_fetches(pass, first_column, slab / at_once);
    const Index second = std::min(at_once, slabs - slab) - 1;
    pairs_->multiply_cells({.rows = {rows.values, rows.per_cell, rows.notes, rows.pitch},
                            .split = split,
                            .per_chunk = group_ * kRowPitch,
                            .terms = depth.size(),
                            .slab = x_sum_ + pair_slab(slab, pass),
                            .out = product_ + slab * per_row_slab_ + first_column * kCell,
                            .to_second_slab = second * kPairSlab,
                            .to_second_out = second * per_row_slab_,
                            .accumulates = depth.begin > 0,
                            .ahead = w_cells_,
                            .fetches = fetches_.over(split.chunks, depth.size())});
  }
}

paired::CellRows<float> BlockProducts::w_group(Index group) const {
  float* const values = w_cells_ + group * group_ * kRowPitch;
  return {values, group_ * kCell, values + group_ * kPassDepth, kCell};
}

void BlockProducts::equalise_w(const WeightSums& sums, Index first, RowSplit split, Index depth) {
  constexpr Index kRowsAhead = 4;
  for (Index group = 0; group < split.chunks; ++group) {
    const Index count = split.rows - (group < split.longer ? 0 : 1);
    for (Index i = 0; i < count; ++i) {
      for (int term = 0; streams_x_ && term < sums.all.terms(); ++term) {
        const float* const later = sums.all.term(term, first + i + kRowsAhead);
        for (Index k = 0; later != nullptr && k < depth; k += kCell)
          __builtin_prefetch(later + k, 0, 2);
      }
      sums.all.write(first + i, w_rows_ + i * kRowPitch);
      sums.unmeasured.measure(first + i);
    }
    pairs_->equalise_rows(w_group(group), {w_rows_, kRowPitch, kCell, count, depth});
    first += count;
  }
}

// The calls for the panels share out the pieces, and the next pass's terms unless x streams. Each
// also prefetches for the one after it.
void BlockProducts::list_fetches(Index pass, Index first_column, Index call) {
  const Index at_once = panel_rows_ / kCell;
  const Index calls = ceil_div(x_.part_rows(), panel_rows_);
  const bool wraps = pass + 1 == length(w_sums_);
  const Index next_pass = wraps ? 0 : pass + 1;
  const Index next_column = first_column + (wraps ? chunk_ : 0);
  fetches_.clear();
  const auto fetch = [&](const float* start, Index floats) {
    if (start != nullptr) fetches_.add(start - w_cells_, floats);
  };
  const bool is_last = call + 1 == calls;
  const Index slab = is_last ? 0 : (call + 1) * at_once;
  if (streams_x_) {
    fetch(x_sum_ + pair_slab(slab, is_last ? next_pass : pass), at_once * kPairSlab);
  } else {
    const Sum& next = w_sums_[next_pass].all;
    for (Index i = chunk_ * call / calls; i < chunk_ * (call + 1) / calls; ++i) {
      for (int term = 0; term < next.terms(); ++term)
        fetch(next.term(term, next_column + i), kPassDepth);
    }
  }
  const Index pieces = length(pieces_);
  for (Index i = pieces * call / calls; i < pieces * (call + 1) / calls; ++i)
    fetch(pieces_[i], kPassDepth);
  const Index column = is_last ? next_column : first_column;
  for (Index i = 0; (is_last ? next_pass : pass) == 0 && i < at_once; ++i)
    fetch(product_ + (slab + i) * per_row_slab_ + column * kCell, chunk_ * kCell);
}

Index BlockProducts::pair_slab(Index slab, Index pass) const {
  return (pass * x_.part_rows() / kCell + slab) * kPairSlab;
}

void BlockProducts::prepare_x(const Sweep& sweep) {
  x_sums_.clear();
  for (Index i = 0; i < sweep.passes(); ++i)
    x_sums_.emplace_back(x_, sweep.product->x, sweep.pass(i));
}

// An item is one row over one pass. They are counted by pass, and then by row.
void BlockProducts::list_x(Range items) {
  for (Index item = items.begin; item < items.end; ++item) {
    const Sum& sum = x_sums_[item / x_.part_rows()];
    for (int t = 0; t < sum.terms(); ++t) {
      if (const float* piece = sum.term(t, item % x_.part_rows())) pieces_.push_back(piece);
    }
  }
}

// Each sixteenth row completes a slab, which is transposed into its panel.
void BlockProducts::sum_x(const Sweep& sweep, Range items) {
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
    const Index depth = sweep.pass(pass).size();
    const auto transpose = [&](float* out, Index width) {
      kernels_.copy({.out = out,
                     .in = {x_rows_},
                     .outer = {depth, {width, 1}},
                     .inner = {kCell, {1, kRowPitch}}});
    };
    if (pairs_ != nullptr) {
      float* const slab = next_x_sum_ + pair_slab(row / kCell, pass);
      transpose(slab + paired::kSlabHead, kCell);
      pairs_->equalise_columns(slab, slab + paired::kSlabHead, depth, row / kCell);
      continue;
    }
    const Index panel = row / panel_rows_ * panel_rows_;
    const Index width = std::min(panel_rows_, x_.part_rows() - panel);
    transpose(next_x_sum_ + panel * sweep.depth.size() + pass * kPassDepth * width +
                  (row + 1 - kCell - panel),
              width);
  }
}

// Squares of 16 by 16 are counted by columns, and then by rows.
float* BlockProducts::place_of(const Part& part, Index square) const {
  const Index row_slabs = x_.part_rows() / kCell;
  const Index column = part.column * w_.part_rows() + square / row_slabs * kCell;
  return y_ + column * x_.padded_rows() + (part.row * row_slabs + square % row_slabs) * kSquare;
}

void BlockProducts::add_to_y(const StrassenProduct& product, Range squares) {
  alignas(64) std::array<float, kSquare> turned;
  for (Index square = squares.begin; square < squares.end; ++square) {
    const Index column_slab = square / (x_.part_rows() / kCell);
    const Index row_slab = square % (x_.part_rows() / kCell);
    kernels_.copy({.out = turned.data(),
                   .in = {product_ + column_slab * per_column_slab_ + row_slab * per_row_slab_},
                   .outer = {kCell, {kCell, 1}},
                   .inner = {kCell, {1, kCell}}});
    // The micro-kernel skips vectors that hold only padding.
    const Index made = std::min<Index>(x_.rows() - row_slab * kCell, kCell);
    std::fill(turned.begin() + made * kCell, turned.end(), 0.0f);
    if (products_.size() > 1)
      kernels_.raise_peaks(&peaks_[row_slab * kSquare], turned.data(), kCell);
    for (const Part& part : product.y) {
      float* y = place_of(part, square);
      const std::array<Term, 2> terms = {Term{turned.data(), part.sign}, Term{y, 1}};
      kernels_.combine(y, terms.data(), part.is_first ? 1 : 2, kCell);
      const Index column = part.column * w_.part_rows() + column_slab * kCell;
      if (!part.is_last || column >= length(bias_)) continue;
      kernels_.map[static_cast<int>(Op::add)](
          {.out = y, .in = {y, &bias_[column]}, .inner = {kCell, {kCell, kCell}}});
    }
  }
}

float BlockProducts::peak(Range rows) const {
  EnergyRange range;
  for (Index row = rows.begin; row < rows.end; ++row) {
    for (int lane = 0; lane < kCell; ++lane) range.add(peaks_[row % x_.part_rows() * kCell + lane]);
  }
  return range.most();
}

}  // namespace tailfuse::cpu::streamed
