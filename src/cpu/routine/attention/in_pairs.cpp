// Both of attention's products as paired ones. The rows are the keys, and then the features of the
// values. The queries are the columns of both.
//
// A paired sum errs by the sizes of whole rows and columns, even where large terms meet zeros. So
// the screen bounds those sizes, and with them the absolute errors of the scores and the results.
#include "cpu/contraction/contractor.h"
#include "cpu/contraction/paired/inside.h"
#include "cpu/routine/attention/common.h"

namespace tailfuse::cpu::attention {
namespace {

// For the root of the sum of a score's squared terms, were the features shuffled. Such a score errs
// by about 1e-5.
constexpr float kMostScore = 64;
constexpr float kMostValue = 16;  // For the RMS of a feature over a block of keys.
constexpr float kMostTinyShare = 0.125f;

// One block of keys or values, as the micro-kernel's rows.
struct Block {
  Block(Index most_rows, Index terms)
      : per_cell(staggered(most_rows * kCell)),
        notes(terms / kCell * per_cell),
        pitch(round_up(most_rows, kCell)),
        floats(notes + paired::kNotes * pitch) {}

  template <class Float>
  paired::CellRows<Float> at(Float* start) const {
    return {start, per_cell, start + notes, pitch};
  }

  Index per_cell;
  Index notes;
  Index pitch;
  Index floats;
};

class InPairs final : public Common {
 public:
  InPairs(const Job& job, std::unique_ptr<Products> plain)
      : Common(job),
        plain_(std::move(plain)),
        own_(own_kernels<OwnKernels>(job.kernels)),
        pairs_(own_kernels<paired::OwnKernels>(job.kernels)),
        step_(block_keys(k_.rows, true)),
        key_block_(step_, k_.columns),
        value_block_(v_.columns, step_),
        q_per_slab_(staggered(paired::kSlabHead + q_.columns * kCell)),
        sums_per_slab_(staggered(v_.columns * kCell)) {}

  void forget_operands() override {
    latest_ = {};
    plain_->forget_operands();
  }

  bool are_paired() const override { return true; }

  Products& start(const Queries& queries) override {
    const std::pair head = {matrix(1, queries), matrix(2, queries)};
    if (std::exchange(latest_, head) != head) head_passes_ = pack_head();
    rows_ = queries.rows.size();
    slabs_ = queries.slabs();
    return head_passes_ && pack_queries(queries) ? *this : plain_->start(queries);
  }

  void score(Range keys, float* block) override {
    multiply({.rows = key_block_.at<const float>(keys_at(keys.begin)),
              .split = split(keys.size()),
              .terms = k_.columns,
              .slab = queries_,
              .out = block},
             q_per_slab_, kPerSlab);
  }

  void add(Range keys, const float* block, const Running* running) override {
    if (keys.begin > 0) rescale(sums_, slabs_, sums_per_slab_, running);
    multiply({.rows = value_block_.at<const float>(values_at(keys.begin)),
              .split = split(v_.columns),
              .terms = round_up(keys.size(), kCell),
              .slab = block - paired::kSlabHead,
              .out = sums_,
              .accumulates = keys.begin > 0},
             kPerSlab, sums_per_slab_);
  }

  void finish(const float* factors, float* out) override {
    store(sums_, rows_, sums_per_slab_, factors, out);
  }

 private:
  float* keys_at(Index key) const {
    return blocks_ + key / step_ * (key_block_.floats + value_block_.floats);
  }
  float* values_at(Index key) const { return keys_at(key) + key_block_.floats; }

  RowSplit split(Index rows) const {
    return split_rows(rows, paired::chunk_rows(job_.kernels.accumulators));
  }

  // It is NaN if one of them is.
  float largest_of(const float* floats, Index count) const {
    EnergyRange sizes;
    sizes.add(job_.kernels, {.in = {floats}, .inner = {count, {0, 1}}});
    return sizes.most();
  }

  // Returns the largest of the rows' scales.
  float equalise(const paired::CellRows<float>& to, const paired::RowSource& from) const {
    pairs_.equalise_rows(to, from);
    return largest_of(to.notes + 2 * to.pitch, from.rows);
  }

  // Returns whether it passes the screen.
  bool pack_head() {
    const Index width = std::max(k_.columns, v_.columns);
    const Index turned = v_.columns * step_;
    factors_ = head_.reserve(k_.columns * kCell + width * (k_.rows + 1) + turned +
                             ceil_div(k_.rows, step_) * (key_block_.floats + value_block_.floats));
    float* const each = factors_ + k_.columns * kCell;
    float* const rows = each + width;
    blocks_ = rows + width * k_.rows + turned;
    return pack_values({rows, v_.rows, v_.columns, each}, blocks_ - turned) &&
           pack_keys({rows, k_.rows, k_.columns, each});
  }

  bool pack_values(const Features& values, float* turned) {
    copy(values.rows, values.width, 1, latest_.second, v_, v_.rows);
    own_.count_tiny(values);
    if (largest_of(values.each, values.width) > kMostTinyShare) return false;
    for (Index first = 0; first < v_.rows; first += step_) {
      const Index count = std::min(step_, v_.rows - first);
      if (count % kCell != 0) std::fill_n(turned, values.width * step_, 0.0f);
      job_.kernels.copy({.out = turned,
                         .in = {values.rows + first * values.width},
                         .outer = {values.width, {step_, 1}},
                         .inner = {count, {1, values.width}}});
      if (!(equalise(value_block_.at(values_at(first)),
                     {turned, step_, kCell, values.width, round_up(count, kCell)}) <= kMostValue))
        return false;
    }
    return true;
  }

  // What all keys share adds the same to each of a query's scores, which the softmax ignores. The
  // size of each feature moves over to the queries.
  bool pack_keys(const Features& keys) {
    copy(keys.rows, keys.width, 1, latest_.first, k_, k_.rows);
    own_.standardise(keys);
    if (!std::isfinite(largest_of(keys.each, keys.width))) return false;
    for (Index i = 0; i < keys.width; ++i)
      std::fill_n(factors_ + i * kCell, kCell, keys.each[i] * scale_);
    largest_key_ = 0;
    for (Index first = 0; first < k_.rows; first += step_) {
      const paired::RowSource rows{keys.rows + first * keys.width, keys.width, kCell,
                                   std::min(step_, k_.rows - first), keys.width};
      largest_key_ = std::max(largest_key_, equalise(key_block_.at(keys_at(first)), rows));
    }
    return true;
  }

  bool pack_queries(const Queries& queries) {
    queries_ = task_.reserve(kMostSlabs * (q_per_slab_ + sums_per_slab_));
    sums_ = queries_ + kMostSlabs * q_per_slab_;
    float* const terms = queries_ + paired::kSlabHead;
    pack_panel(job_.kernels,
               {matrix(0, queries) + queries.rows.begin * q_.per_row, q_.columns, q_.per_column,
                rows_, q_.per_row},
               terms, q_per_slab_);
    job_.kernels.map[static_cast<int>(Op::mul)]({.out = terms,
                                                 .in = {terms, factors_},
                                                 .outer = {slabs_, {q_per_slab_, q_per_slab_}},
                                                 .inner = {q_.columns, {kCell, kCell, kCell}}});
    const float most = kMostScore / (largest_key_ * std::sqrt(static_cast<float>(q_.columns)));
    for (Index slab = 0; slab < slabs_; ++slab) {
      float* const head = queries_ + slab * q_per_slab_;
      pairs_.equalise_columns(head, head + paired::kSlabHead, q_.columns, slab);
      if (!(largest_of(head, kCell) < most)) return false;
    }
    return true;
  }

  void multiply(const paired::CellPairs& all, Index per_slab, Index out_per_slab) const {
    const Index at_once = paired::slabs_at_once(job_.kernels.vector_width);
    paired::CellPairs task = all;
    for (Index slab = 0; slab < slabs_; slab += at_once) {
      const Index second = std::min(at_once, slabs_ - slab) - 1;
      task.slab = all.slab + slab * per_slab;
      task.out = all.out + slab * out_per_slab;
      task.to_second_slab = second * per_slab;
      task.to_second_out = second * out_per_slab;
      pairs_.multiply_cells(task);
    }
  }

  std::unique_ptr<Products> plain_;
  const OwnKernels& own_;
  const paired::OwnKernels& pairs_;
  Index step_;  // The keys of a block.
  Block key_block_;
  Block value_block_;
  Index q_per_slab_;
  Index sums_per_slab_;

  std::pair<Address, Address> latest_{};  // The head that is packed.
  bool head_passes_ = false;
  float largest_key_ = 0;
  Scratch head_;
  float* factors_ = nullptr;  // A cell for each feature of the queries.
  float* blocks_ = nullptr;   // Of keys and of values, in turn.

  Scratch task_;
  float* queries_ = nullptr;
  float* sums_ = nullptr;
  Index rows_ = 0;
  Index slabs_ = 0;
};

}  // namespace

std::unique_ptr<Products> make_pairs(const Job& job, std::unique_ptr<Products> plain) {
  return std::make_unique<InPairs>(job, std::move(plain));
}

}  // namespace tailfuse::cpu::attention
