#include "cpu/contraction/streamed/in_pairs.h"

#include "base/cpu_info.h"
#include "base/interruption.h"
#include "cpu/dispatch.h"

namespace tailfuse::cpu::streamed {

static constexpr Index kStagedPitch = kPassDepth + kCell;
static_assert(kPassDepth <= paired::kMostSummedTerms);

PairedProducts::PairedProducts(const Kernels& kernels, int levels, BlockOperand& x, BlockOperand& w)
    : kernels_(kernels),
      pairs_(own_kernels<paired::OwnKernels>(kernels)),
      products_(strassen_products(levels)),
      x_(x),
      w_(w),
      passes_(ceil_div(x.part_depth(), kPassDepth)),
      step_(round_up(ceil_div(x.part_depth(), passes_), kCell)) {}

void PairedProducts::multiply(BlockResult& y) {
  const Index slabs = x_.part_rows() / kCell;
  const Index stripe_floats = kStripeRows / chunk_rows_ * chunk_floats();
  staged_ = work_.reserve(kCell * kStagedPitch + 2 * stripe_floats + slabs * kStripeRows * kCell +
                          passes_ * slabs * slab_floats());
  w_cells_ = staged_ + kCell * kStagedPitch;
  next_w_cells_ = w_cells_ + stripe_floats;
  sums_ = next_w_cells_ + stripe_floats;
  x_cells_ = sums_ + slabs * kStripeRows * kCell;

  Turn turn = {products_.data(), {0, std::min(kStripeRows, w_.part_rows())}};
  Rows rows = rows_for(turn, w_cells_);
  sum_w(rows, rows.split.chunks);
  while (turn.product != nullptr) {
    check_interruption();  // A block may take a second.
    if (turn.stripe.begin == 0 && turn.pass == 0) sum_x(*turn.product);
    const Turn next = after(turn);
    run(turn, next, y);
    std::swap(w_cells_, next_w_cells_);
    turn = next;
  }
}

Range PairedProducts::depth_of(Index pass) const {
  return {pass * step_, std::min((pass + 1) * step_, x_.part_depth())};
}

PairedProducts::Turn PairedProducts::after(const Turn& turn) const {
  if (turn.pass + 1 < passes_) return {turn.product, turn.stripe, turn.pass + 1};
  const bool is_finished = turn.stripe.end == w_.part_rows();
  if (is_finished && turn.product == &products_.back()) return {};
  const Index first = is_finished ? 0 : turn.stripe.end;
  return {turn.product + (is_finished ? 1 : 0),
          {first, std::min(first + kStripeRows, w_.part_rows())}};
}

void PairedProducts::run(const Turn& turn, const Turn& next, BlockResult& y) {
  const Index all_slabs = x_.part_rows() / kCell;
  const Index at_once = paired::slabs_at_once(kernels_.vector_width);
  const bool is_x_far =
      passes_ * all_slabs * slab_floats() * Index{sizeof(float)} > cpu_info().l2_bytes / 2;
  const Index chunks = split_rows(turn.stripe.size(), chunk_rows_).chunks;
  Rows later = rows_for(next.product != nullptr ? next : Turn{turn.product}, next_w_cells_);
  const auto fetch = [&](paired::FetchList& list, const float* start, Index floats) {
    if (start != nullptr) list.add(start - w_cells_, floats);
  };
  for (Range slabs; slabs.end < all_slabs;) {
    slabs = {slabs.end, std::min(slabs.end + at_once, all_slabs)};
    const auto each_finished_square = [&](auto body) {
      if (next.pass > 0) return;
      for (Index column = turn.stripe.begin; column < turn.stripe.end; column += kCell) {
        for (Index row = slabs.begin; row < slabs.end; ++row) body(Square{row, column / kCell});
      }
    };
    early_.clear();
    if (is_x_far)
      fetch(early_, slabs.end < all_slabs ? x_slab(slabs.end, turn.pass) : x_slab(0, next.pass),
            at_once * slab_floats());
    each_finished_square([&](Square square) {
      for (const Part& part : turn.product->y)
        fetch(early_, y.place_of(part, square), kSquareFloats);
    });
    late_.clear();
    const Index share = later.split.chunks * slabs.end / all_slabs;
    const Range rows = {later.start_of(later.chunks_done), later.start_of(share)};
    for (int term = 0; term < later.all.terms(); ++term) {
      if (const float* const first = later.all.term(term, rows.begin))
        late_.add(first - w_cells_, w_.in_floats(later.depth), rows.size(), w_.pitch());
    }
    const Index early = std::max<Index>(chunks - late_.least_chunks(depth_of(turn.pass).size()), 0);
    multiply_chunks(turn, slabs, {0, early}, early_);
    multiply_chunks(turn, slabs, {early, chunks}, late_);
    sum_w(later, share);
    each_finished_square([&](Square square) {
      y.add(*turn.product, square,
            sums_ + (square.row * kStripeRows + square.column * kCell - turn.stripe.begin) * kCell);
    });
  }
}

void PairedProducts::multiply_chunks(const Turn& turn, Range slabs, Range chunks,
                                     const paired::FetchList& fetches) const {
  if (chunks.empty()) return;
  const RowSplit split = split_rows(turn.stripe.size(), chunk_rows_);
  const paired::CellRows<float> rows = chunk_in(w_cells_, chunks.begin);
  const Index depth = depth_of(turn.pass).size();
  pairs_.multiply_cells(
      {.rows = {rows.values, rows.per_cell, rows.notes, rows.pitch},
       .split = {chunks.size(), split.rows, split.longer - chunks.begin},
       .per_chunk = chunk_floats(),
       .terms = depth,
       .slab = x_slab(slabs.begin, turn.pass),
       .out = sums_ + (slabs.begin * kStripeRows + first_row(split, chunks.begin)) * kCell,
       .to_second_slab = (slabs.size() - 1) * slab_floats(),
       .to_second_out = (slabs.size() - 1) * kStripeRows * kCell,
       .accumulates = turn.pass > 0,
       .ahead = w_cells_,
       .fetches = fetches.over(chunks.size(), depth)});
}

float* PairedProducts::x_slab(Index slab, Index pass) const {
  return x_cells_ + (pass * x_.part_rows() / kCell + slab) * slab_floats();
}

void PairedProducts::sum_x(const StrassenProduct& product) {
  for (Index slab = 0; slab < x_.part_rows() / kCell; ++slab) {
    for (Index pass = 0; pass < passes_; ++pass) {
      const Index depth = depth_of(pass).size();
      const Sum sum(x_, product.x, depth_of(pass));
      const bool is_last = pass + 1 == passes_;
      const Sum next(x_, product.x, depth_of(is_last ? 0 : pass + 1));
      float* const head = x_slab(slab, pass);
      for (Index i = 0; i < kCell; ++i) {
        for (int term = 0; term < next.terms(); ++term) {
          const float* const later = next.term(term, (is_last ? slab + 1 : slab) * kCell + i);
          for (Index k = 0; later != nullptr && k < x_.in_floats(step_); k += kCell)
            __builtin_prefetch(later + k, 0, 2);
        }
        for (Index k = 0; k < depth; k += kCell) __builtin_prefetch(head + i * depth + k, 0, 2);
        sum.write(slab * kCell + i, staged_ + i * kStagedPitch);
      }
      kernels_.copy({.out = head + paired::kSlabHead,
                     .in = {staged_},
                     .outer = {depth, {kCell, 1}},
                     .inner = {kCell, {1, kStagedPitch}}});
      pairs_.equalise_columns(head, head + paired::kSlabHead, depth, slab);
    }
  }
}

Index PairedProducts::chunk_floats() const {
  return chunk_rows_ * step_ + Index{paired::kNotes} * kCell;
}

paired::CellRows<float> PairedProducts::chunk_in(float* cells, Index chunk) const {
  float* const notes = cells + chunk * chunk_floats();  // They are read first.
  return {notes + Index{paired::kNotes} * kCell, chunk_rows_ * kCell, notes, kCell};
}

PairedProducts::Rows PairedProducts::rows_for(const Turn& turn, float* cells) const {
  const Range depth = depth_of(turn.pass);
  return {.all = {w_, turn.product->w, depth},
          .unmeasured = {w_, turn.product->new_w, depth},
          .stripe = turn.stripe,
          .depth = depth.size(),
          .split =
              turn.stripe.empty() ? RowSplit{0, 1, 0} : split_rows(turn.stripe.size(), chunk_rows_),
          .cells = cells};
}

void PairedProducts::sum_w(Rows& rows, Index chunks) {
  for (Index& chunk = rows.chunks_done; chunk < chunks; ++chunk) {
    const Range own = {rows.start_of(chunk), rows.start_of(chunk + 1)};
    const paired::CellRows<float> to = chunk_in(rows.cells, chunk);
    if (const auto parts = rows.all.as_two(own)) {
      pairs_.equalise_sums(to, {*parts, w_.pitch(), own.size(), rows.depth});
    } else {
      for (Index i = 0; i < own.size(); ++i)
        rows.all.write(own.begin + i, staged_ + i * kStagedPitch);
      pairs_.equalise_rows(to, {staged_, kStagedPitch, kCell, own.size(), rows.depth});
    }
    for (Index row = own.begin; row < own.end; ++row) rows.unmeasured.measure(row);
  }
}

}  // namespace tailfuse::cpu::streamed
