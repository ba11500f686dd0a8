#include "cpu/routine/attention/products.h"

#include "cpu/kernels/bfloat16_unit.h"
#include "cpu/routine/attention/common.h"

namespace tailfuse::cpu::attention {
namespace {

constexpr float kModest = 1e12f;
constexpr TapRun kOneRun{};

std::vector<Row> rows(Index count, Index per_input) {
  std::vector<Row> all(count);
  for (Index i = 0; i < count; ++i) all[i] = {i * per_input, i * kCell};
  return all;
}

// Both products have the queries in their lanes, and broadcast the elements of k and v. Long ones
// are copied once for each head, as its rows often lie a power of two apart. With a unit for
// bfloat16, couples take the place of q and k.
class InLanes final : public Common {
 public:
  InLanes(const Job& job)
      : Common(job),
        copies_keys_(job.unit != nullptr || !job.address(1).holds_floats() || k_.per_column != 1 ||
                     (k_.rows > kMostKeys && k_.per_row != k_.columns)),
        per_key_(copies_keys_ ? round_up(k_.columns, job.unit != nullptr ? kCell : 1) : k_.per_row),
        pitch_(staggered(round_up(k_.rows, kCell))),
        key_rows_(rows(std::min(kMostKeys, k_.rows), per_key_)),
        value_rows_(rows(v_.columns, pitch_)),
        q_per_slab_(staggered(q_.columns * kCell)),
        sums_per_slab_(staggered(v_.columns * kCell)) {}

  void forget_operands() override { latest_ = {}; }

  Products& start(const Queries& queries) override {
    rows_ = queries.rows.size();
    slabs_ = queries.slabs();
    has_sums_ = false;
    queries_ = own_.reserve(kMostSlabs * (q_per_slab_ + sums_per_slab_));
    sums_ = queries_ + kMostSlabs * q_per_slab_;
    values_ = head_.reserve(v_.columns * pitch_ + (copies_keys_ ? k_.rows * per_key_ + kCell : 0));
    const std::pair head = {matrix(1, queries), matrix(2, queries)};
    const bool is_new = std::exchange(latest_, head) != head;
    if (is_new) copy_head();
    pack_panel(job_.kernels,
               {matrix(0, queries) + queries.rows.begin * q_.per_row, q_.columns, q_.per_column,
                rows_, q_.per_row},
               queries_, q_per_slab_);
    if (!scales_scores_) scale_cells(queries_, q_.columns, q_per_slab_);
    is_modest_.reset();
    if (job_.unit == nullptr) return *this;
    are_modest();  // While they are floats.
    for (float* slab = queries_; slab != queries_ + slabs_ * q_per_slab_; slab += q_per_slab_)
      job_.unit->couple_cells(slab, slab, q_.columns);
    if (is_new) job_.unit->round_rows({own_keys(), per_key_, keys_, per_key_, k_.rows, k_.columns});
    return *this;
  }

  bool are_modest() override {
    if (!is_head_modest_) {
      is_head_modest_ = are_modest(keys_, k_.rows, per_key_, k_.columns) &&
                        are_modest(values_, v_.columns, pitch_, v_.rows);
    }
    if (!is_modest_)
      is_modest_ =
          *is_head_modest_ && are_modest(queries_, slabs_, q_per_slab_, q_.columns * kCell);
    return *is_modest_;
  }

  void score(Range keys, float* block) override {
    multiply({.input = keys_ + keys.begin * per_key_,
              .weights = queries_,
              .out = block,
              .rows = key_rows_.data(),
              .row_count = keys.size(),
              .depth = job_.unit != nullptr ? ceil_div(k_.columns, 2) : k_.columns,
              .weights_per_slab = q_per_slab_,
              .out_per_slab = kPerSlab},
             job_.unit);
    if (scales_scores_) scale_cells(block, keys.size(), kPerSlab);
  }

  void add(Range keys, const float* block, const Running* running) override {
    if (has_sums_) rescale(sums_, slabs_, sums_per_slab_, running);
    multiply({.input = values_ + keys.begin,
              .weights = block,
              .out = sums_,
              .rows = value_rows_.data(),
              .row_count = v_.columns,
              .depth = keys.size(),
              .weights_per_slab = kPerSlab,
              .out_per_slab = sums_per_slab_,
              .addend = std::exchange(has_sums_, true) ? sums_ : nullptr});
  }

  void finish(const float* factors, float* out) override {
    if (!has_sums_) std::fill_n(sums_, slabs_ * sums_per_slab_, 0.0f);
    store(sums_, rows_, sums_per_slab_, factors, out);
  }

 private:
  bool are_modest(const float* floats, Index rows, Index per_row, Index columns) const {
    EnergyRange sizes;
    sizes.add(job_.kernels,
              {.in = {floats}, .outer = {rows, {0, per_row}}, .inner = {columns, {0, 1}}});
    return sizes.most() < kModest;
  }

  // k keeps its rows, and v is transposed.
  void copy_head() {
    if (copies_keys_) copy(own_keys(), per_key_, 1, latest_.first, k_, k_.rows);
    keys_ = copies_keys_ ? own_keys() : latest_.first.floats();
    copy(values_, 1, pitch_, latest_.second, v_, v_.rows);
    is_head_modest_.reset();
  }

  float* own_keys() const { return values_ + v_.columns * pitch_; }

  void scale_cells(float* cells, Index count, Index per_slab) const {
    alignas(64) std::array<float, kCell> scale;
    scale.fill(scale_);
    multiply_cells(cells, slabs_, count, per_slab, scale.data(), 0);
  }

  void multiply(const Product& all, const Bfloat16Unit* unit = nullptr) const {
    const Index at_once = job_.kernels.panel_slabs;
    Product product = all;
    product.runs = &kOneRun;
    product.run_count = 1;
    for (Index slab = 0; slab < slabs_; slab += at_once) {
      product.channels = static_cast<int>(std::min(at_once, slabs_ - slab) * kCell);
      product.weights = all.weights + slab * all.weights_per_slab;
      product.out = all.out + slab * all.out_per_slab;
      product.addend = all.addend != nullptr ? product.out : nullptr;
      (unit != nullptr ? unit->multiply : job_.kernels.multiply)(product);
    }
  }

  // Only a power of two leaves a query exact in bfloat16.
  bool scales_scores_ = job_.unit != nullptr && std::ldexp(1.0f, std::ilogb(scale_)) != scale_;
  bool copies_keys_;
  Index per_key_;
  Index pitch_;  // Of the transposed values.
  std::vector<Row> key_rows_;
  std::vector<Row> value_rows_;
  Index q_per_slab_;
  Index sums_per_slab_;
  Scratch own_;
  Scratch head_;
  std::pair<Address, Address> latest_{};  // The head that is copied.
  std::optional<bool> is_head_modest_;
  std::optional<bool> is_modest_;
  const float* keys_ = nullptr;
  float* values_ = nullptr;
  float* queries_ = nullptr;
  float* sums_ = nullptr;
  Index rows_ = 0;
  Index slabs_ = 0;
  bool has_sums_ = false;
};

// For a few queries, as when a token is generated. It reads k and v once, where they lie, and
// widens a block at a time if they have 16 bits.
class InPlace final : public Common {
 public:
  static constexpr Index kMostQueries = 4;

  static bool applies(const Job& job) {
    const auto has_cells = [&](int i) {
      return job.strides(i).back() == 1 && job.operand(i).shape.back() % kCell == 0;
    };
    return job.node.shape.end()[-2] <= kMostQueries && has_cells(1) && has_cells(2);
  }

  explicit InPlace(const Job& job)
      : Common(job), key_rows_(rows(std::min(kMostKeys, k_.rows), pitch_of(job.address(1), k_))) {}

  Products& start(const Queries& queries) override {
    keys_ = matrix(1, queries);
    values_ = matrix(2, queries);
    queries_ = own_.reserve(q_.rows * (q_.columns + v_.columns));
    sums_ = queries_ + q_.rows * q_.columns;
    copy(queries_, q_.columns, 1, matrix(0, queries), q_, q_.rows);
    for (Index i = 0; i < q_.rows * q_.columns; ++i) queries_[i] *= scale_;
    std::fill_n(sums_, q_.rows * v_.columns, 0.0f);
    return *this;
  }

  void score(Range keys, float* block) override {
    static constexpr std::array<float, kMostQueries> kNoBias{};
    job_.kernels.multiply_narrow({.input = floats_of(keys_, k_, keys),
                                  .weights = queries_,
                                  .bias = kNoBias.data(),
                                  .out = block,
                                  .rows = key_rows_.data(),
                                  .row_count = keys.size(),
                                  .runs = &kOneRun,
                                  .run_count = 1,
                                  .depth = k_.columns,
                                  .channels = static_cast<int>(q_.rows),
                                  .weights_per_slab = q_.columns});
  }

  void add(Range keys, const float* block, const Running* running) override {
    const float* const values = floats_of(values_, v_, keys);
    for (Index row = 0; row < q_.rows; ++row) {
      own_kernels<OwnKernels>(job_.kernels)
          .add_rows(sums_ + row * v_.columns, v_.columns, running->rescale[row], block + row,
                    values, keys.size(), pitch_of(values_, v_));
    }
  }

  void finish(const float* factors, float* out) override {
    const Shape& strides = job_.result_strides();
    for (Index row = 0; row < q_.rows; ++row) {
      for (Index i = 0; i < v_.columns; ++i)
        out[row * strides.end()[-2] + i * strides.back()] =
            sums_[row * v_.columns + i] * factors[row];
    }
  }

 private:
  static Index pitch_of(Address data, const Operand& x) {
    return data.holds_floats() ? x.per_row : x.columns;
  }

  const float* floats_of(Address data, const Operand& x, Range keys) {
    data += keys.begin * x.per_row;
    if (data.holds_floats()) return data.floats();
    float* const wide = widened_.reserve(kMostKeys * x.columns + kCell);
    copy(wide, x.columns, 1, data, x, keys.size());
    return wide;
  }

  std::vector<Row> key_rows_;
  Scratch own_;
  Scratch widened_;
  Address keys_;
  Address values_;
  float* queries_ = nullptr;
  float* sums_ = nullptr;
};

}  // namespace

std::unique_ptr<Products> Products::make(const Job& job, bool pairs) {
  if (InPlace::applies(job)) return std::make_unique<InPlace>(job);
  auto plain = std::make_unique<InLanes>(job);
  if (pairs) return make_pairs(job, std::move(plain));
  return plain;
}

}  // namespace tailfuse::cpu::attention
