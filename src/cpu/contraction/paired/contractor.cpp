#include "cpu/contraction/paired/contractor.h"

#include <numeric>
#include <utility>

#include "base/interruption.h"
#include "cpu/dispatch.h"

namespace tailfuse::cpu::paired {

static constexpr std::array<float, kCell> kNoBias{};

PairContractor::PairContractor(const TileLayout& layout, const Stage& stage,
                               const ContractionOperands& operands)
    : DirectContractor(layout, stage, operands, operands.packed),
      own_(own_kernels<OwnKernels>(layout.kernels())),
      passes_(contraction_),
      width_(layout.kernels().vector_width),
      held_(std::clamp<Index>(contraction_.loops.depth / passes_.step, 1, passes_.count)) {}

void PairContractor::fill(const Tile& tile) {
  if (!operands_.packed->is_finite) {
    // The rows hold the padding as zeros, which such weights must not meet.
    if (!plain_) plain_.emplace(layout_, stage_, operands_, nullptr);
    return plain_->fill(tile);
  }
  const int lane = layout_.lane_axis();
  phases_.move_to(tile.box);
  if (std::exchange(placed_, &phases_.all()) != &phases_.all()) place_rows();
  take_room();
  const float* const input = pack_input({0, contraction_.depth});
  Box positions = tile.box;
  positions[lane] = {};
  const bool is_packed =
      std::exchange(rows_box_, positions) == positions && passes_.count == length(held_);
  addend_ = contraction_.finish.addend >= 0 ? layout_.in_memory(tile.box, operands_.addend).data
                                            : nullptr;

  const Range channels = tile.box[lane];
  const Index end = round_up(channels.end, kCell);
  Index plain = 0;
  for (Range some; some.end < passes_.count;) {
    if (some.end > 0) check_interruption();
    some = {some.end, std::min(some.end + length(held_), passes_.count)};
    for (Index pass = some.begin; pass < some.end && !is_packed; ++pass) pack_rows(input, pass);
    for (Index first = channels.begin; first < end; first += 2 * width_) {
      const Index next = first + 2 * width_;
      for (Index pass = some.begin; pass < some.end; ++pass) {
        plain += multiply(tile, first, pass,
                          pass + 1 < some.end        ? fetches_for(first, pass + 1)
                          : next < end               ? fetches_for(next, some.begin)
                          : some.end < passes_.count ? fetches_for(channels.begin, some.end)
                                                     : fetches_for(next, 0));
      }
    }
  }
  if (plain > 0) operands_.screened_out += plain;
}

Index PairContractor::multiply(const Tile& tile, Index first, Index pass, const Fetches& fetches) {
  const int lane = layout_.lane_axis();
  const Range channels = tile.box[lane];
  const PassRows& own = held_[pass % length(held_)];
  const Index at = (first - channels.begin) / kCell * tile.stride[lane] + first % kCell;
  const bool has_second = first + width_ < round_up(channels.end, kCell);
  const float* const addends = pass > 0 ? tile.data : addend_;
  PairedProduct product{.input = own.rows,
                        .outs = outs_.data(),
                        .split = split_,
                        .has_outliers = own.has_outliers.data(),
                        .terms = round_up(passes_[pass].size(), kTermsAtOnce),
                        .biases = {kNoBias.data(), kNoBias.data()},
                        .out = tile.data + at,
                        .to_second = has_second ? tile.stride[lane] : 0,
                        .addend = addends != nullptr ? addends + at : nullptr,
                        .clamp = pass + 1 == passes_.count ? contraction_.finish.clamp : Clamp{},
                        .fetches = fetches,
                        .keeps_weights = passes_.step > kPassDepth};
  if (pass % length(held_) == 0 && (pass > 0 || !contraction_.through.empty())) {
    // The next panel's, which may be the next pass's first or lie in the next tile.
    const bool is_last = first + 2 * width_ >= channels.end;
    const Index beside = at + ceil_div(2 * width_, kCell) * tile.stride[lane];
    const Index next = !is_last                               ? beside
                       : pass + length(held_) < passes_.count ? 0
                       : channels.end < stage_.domain[lane]   ? beside
                                                              : beside + outs_.back();
    product.next_sums = {tile.data + next,
                         addends != nullptr && addends != tile.data ? addends + next : nullptr};
  }
  if (pass == 0)
    product.biases = {&operands_.bias[first], &operands_.bias[has_second ? first + width_ : first]};
  if (find_panels(product, first, pass)) product.pairs = own.pairs.data();
  own_.multiply(product);
  return product.pairs != nullptr ? own.failed_chunks : split_.chunks;
}

void PairContractor::restart() {
  rows_box_.reset();
  plain_.reset();
  DirectContractor::restart();
}

void PairContractor::place_rows() {
  std::size_t rows = 0;
  for (const Phase& phase : phases_.all()) rows += phase.rows.size();
  outs_.clear();
  outs_.reserve(rows);
  starts_.reserve(rows);
  for (const Phase& phase : phases_.all()) {
    for (const Row& row : phase.rows) outs_.push_back(row.out);
  }
  const Index count = length(outs_);
  const Index most = chunk_rows(layout_.kernels().accumulators);
  split_ = split_rows(count, most);
  starts_.clear();
  for (Index chunk = 0; chunk < split_.chunks; ++chunk) {
    const Index size = first_row(split_, chunk + 1) - first_row(split_, chunk);
    for (Index row = 0; row < size; ++row)
      starts_.push_back(chunk * most * passes_.step + row * kCell);
  }
}

void PairContractor::take_room() {
  const Index each = round_up(length(outs_), kCell) + kCell;
  const Index most = chunk_rows(layout_.kernels().accumulators);
  const Index per_pass = 4 * each + split_.chunks * most * passes_.step;
  float* floats = row_floats_.reserve(length(held_) * per_pass);
  // Finding them takes as long as a row's products with a few dozen columns.
  constexpr Index kColumnsWorthOutliers = 192;
  // Rows that are all held serve the next tiles along the lanes too.
  const Axes& served = length(held_) == passes_.count ? stage_.domain : stage_.tile;
  const bool has_outliers = served[layout_.lane_axis()] >= kColumnsWorthOutliers;
  for (PassRows& own : held_) {
    own.outliers.resize(has_outliers ? outs_.size() : 0);
    own.rows = {.values = floats + 4 * each,
                .starts = starts_.data(),
                .scales = floats,
                .failures = floats + each,
                .corrections = {floats + 2 * each, floats + 3 * each},
                .outliers = has_outliers ? own.outliers.data() : nullptr};
    floats += per_pass;
  }
}

void PairContractor::pack_rows(const float* input, Index pass) {
  const Range terms = passes_[pass];
  auto& [rows, outliers, has_outliers, pairs, failed_chunks] = held_[pass % length(held_)];
  const float* factors = packed_ + passes_.input_factors(pass);
  std::array<float, kMostTermsInPass> gated;
  if (const std::span<const float> gate = gates(); !gate.empty()) {
    std::copy_n(factors, passes_.step, gated.begin());
    for (Index k = 0; k < terms.size(); ++k) gated[k] *= gate[terms.begin + k];
    factors = gated.data();
  }
  Index first = 0;
  for (const Phase& phase : phases_.all()) {
    runs_.clear();
    for (const TapRun& run : phase.runs) {
      const Index start = run.weights / kCell;
      const Range own = {std::max(start, terms.begin),
                         std::min(start + run.taps * contraction_.depth, terms.end)};
      if (!own.empty())
        runs_.push_back({run.input + own.begin - start, own.begin - terms.begin, own.size()});
    }
    own_.pack_rows(rows, {.input = input,
                          .rows = phase.rows.data(),
                          .first = first,
                          .count = length(phase.rows),
                          .runs = runs_.data(),
                          .run_count = length(runs_),
                          .terms = terms.size(),
                          .factors = factors});
    first += length(phase.rows);
  }
  pairs.assign(split_.chunks, 1);
  failed_chunks = 0;
  has_outliers.assign(split_.chunks, 0);
  for (Index chunk = 0; chunk < split_.chunks; ++chunk) {
    const Index begin = first_row(split_, chunk);
    const Index end = first_row(split_, chunk + 1);
    for (Index row = begin; row < end && rows.outliers != nullptr; ++row)
      has_outliers[chunk] |= outliers[row].values[0] != 0 ? 1 : 0;
    if (std::reduce(rows.failures + begin, rows.failures + end) == 0) continue;
    pairs[chunk] = 0;
    ++failed_chunks;
  }
}

Range PairContractor::slabs_of(Index first) const {
  return {first / kCell, std::min(ceil_div(first + 2 * width_, kCell), operands_.packer.slabs())};
}

// A vector past the last slab is not wanted, and repeats the one before.
bool PairContractor::find_panels(PairedProduct& product, Index first, Index pass) {
  const Range slabs = slabs_of(first);
  const Index floats = passes_.panel_floats();
  const bool is_ahead = contraction_.loops.packs_ahead;
  const float* panels = packed_ + passes_.panel(is_ahead ? slabs.begin : 0, is_ahead ? pass : 0);
  if (!is_ahead) {
    // Narrow vectors come back to a slab, after its other passes.
    const Index kept = 2 * width_ < kCell ? length(held_) : 1;
    float* const own = panel_.reserve(2 * floats * kept) + pass % kept * 2 * floats;
    for (Index i = 0; first % kCell == 0 && i < slabs.size(); ++i)
      paired::pack_panel(operands_.packer, packed_, passes_, slabs.begin + i, pass,
                         own + i * floats);
    panels = own;
  }
  const float* const last = panels + (slabs.size() - 1) * (is_ahead ? passes_.count : 1) * floats;
  product.heads = {panels + first % kCell, last + (first + width_) % kCell};
  return passes_screen(panels) && passes_screen(last);
}

Fetches PairContractor::fetches_for(Index first, Index pass) const {
  const Range slabs = slabs_of(first);
  if (slabs.empty()) return {.first = held_[0].rows.values};
  if (!contraction_.loops.packs_ahead) {
    const Tensor weights = operands_.packer.weights();
    const Address data = weights.data;
    const Index per_row = weights.strides->front();
    const Index pitch = data.in_floats(per_row);
    const Index lines = ceil_div(kCell, split_.chunks);  // So that the chunks cover two slabs.
    if (const Index stride = (*weights.strides)[1]; stride != 1) {
      const Index per_term = data.in_floats(stride);
      // Where weights start within a line, as those of a mapped file do, the panel before has
      // brought the first. So these are the lines with each slab's last weight.
      return {
          .first =
              (data + slabs.begin * kCell + (kCell - 1) + passes_[pass].begin * stride).floats(),
          .second = data.in_floats(kCell),
          .per_cell = lines * per_term,
          .per_chunk = passes_.step / kCell * lines * per_term,
          .chunks = ceil_div(kCell, lines),
          .per_line = per_term};
    }
    const Index rows =
        std::min(slabs.end * kCell, contraction_.group_channels) - slabs.begin * kCell;
    return {.first = (data + slabs.begin * kCell * per_row + passes_[pass].begin).floats(),
            .second = rows / 2 * pitch,
            .per_cell = data.in_floats(kCell),
            .per_chunk = lines * pitch,
            .chunks = ceil_div(rows / 2, lines),
            .floats = lines * pitch,
            .per_line = pitch};
  }
  const Index floats = passes_.panel_floats();
  const Index each = slabs.size() > 1 ? floats : floats / 2;
  const Index cells = std::max<Index>(passes_.step / kCell, 1);
  const Index per_cell = ceil_div(each, split_.chunks * cells);
  return {.first = packed_ + passes_.panel(slabs.begin, pass),
          .second = slabs.size() > 1 ? passes_.count * floats : each,
          .per_cell = per_cell,
          .per_chunk = per_cell * cells,
          .chunks = split_.chunks};
}

}  // namespace tailfuse::cpu::paired
