// Attention with no matrix of scores in memory. A task takes a few queries of one head through all
// keys, a block at a time, and keeps a running softmax. Neither size follows the threads.
#include <cfloat>

#include "base/interruption.h"
#include "base/parallel.h"
#include "cpu/contraction/paired/inside.h"
#include "cpu/routine/attention/products.h"
#include "cpu/routine/attention/scorer.h"

namespace tailfuse::cpu {
namespace attention {
namespace {

class Attention final : public Routine {
 public:
  explicit Attention(const Job& job)
      : Routine(job),
        scorer_(job_),
        own_(own_kernels<OwnKernels>(job.kernels)),
        queries_(job.node.shape.end()[-2]),
        keys_(job.operand(1).shape.end()[-2]),
        pairs_(job.plan.pairs_attention(job.id)),
        unit_(kCell * (pairs_ ? paired::slabs_at_once(job.kernels.vector_width) : 1)),
        units_(ceil_div(queries_, unit_)),
        parts_(ceil_div(units_ * unit_,
                        kCell * (job.kernels.panel_slabs > 1 ? kMostSlabs : kMostSlabs / 2))),
        tasks_(element_count(job.node.shape) / (queries_ * job.node.shape.back()) * parts_),
        block_keys_(block_keys(keys_, pairs_)),
        workers_(job.resources.threads()) {}

  void run() override {
    constexpr double kFlopsWorthSharing = 1e5;
    for (Worker& worker : workers_) {
      if (worker.products) worker.products->forget_operands();
    }
    const bool is_shared = ir::flops(job_.graph, job_.node) >= kFlopsWorthSharing;
    parallel_for(tasks_, is_shared ? length(workers_) : 1, [&](Index task, int worker) {
      const Arena::Use use(job_.resources.arenas[worker]);
      attend(task, workers_[worker]);
    });
  }

 private:
  static constexpr Index kKeysWorthSkipping = 12;  // The operands must be checked for that.
  static constexpr Index kMostKeysFetched = 512;   // More would push this head out of the cache.

  struct alignas(64) Worker {
    std::unique_ptr<Products> products;
    Scratch room;
  };

  Queries queries_of(Index task) const {
    const Index part = task % parts_;
    Queries queries{
        Axes(job_.node.rank() - 2, 0),
        {part * units_ / parts_ * unit_, std::min((part + 1) * units_ / parts_ * unit_, queries_)}};
    task /= parts_;
    for (int axis = job_.node.rank() - 3; axis >= 0; task /= job_.node.shape[axis--])
      queries.matrix[axis] = task % job_.node.shape[axis];
    return queries;
  }

  float* result_of(const Queries& queries) const {
    const Shape& strides = job_.result_strides();
    float* out = job_.result<float>() + queries.rows.begin * strides.end()[-2];
    for (int axis = 0; axis < length(queries.matrix); ++axis)
      out += queries.matrix[axis] * strides[axis];
    return out;
  }

  // A head's rows are short and far apart, so the hardware does not fetch them ahead. These are the
  // task's result, the next task's queries, and its share of the next head.
  std::array<Fetch, 4> fetches_for(Index task, const Queries& queries) const {
    const auto rows_of = [&](int i, const Queries& where, Range rows) {
      const Shape& strides = job_.strides(i);
      const Address first =
          job_.address(i) + start_in(job_, i, where) + rows.begin * strides.end()[-2];
      return Fetch{first.floats(), strides.back() == 1 ? rows.size() : 0,
                   first.in_floats(strides.end()[-2]),
                   first.in_floats(job_.operand(i).shape.back())};
    };
    const Shape& strides = job_.result_strides();
    std::array<Fetch, 4> all = {{{result_of(queries), strides.back() == 1 ? queries.rows.size() : 0,
                                  strides.end()[-2], job_.node.shape.back()}}};
    if (task + 1 < tasks_) {
      const Queries next = queries_of(task + 1);
      all[1] = rows_of(0, next, next.rows);
    }
    if (task + parts_ < tasks_ && keys_ <= kMostKeysFetched) {
      const Index part = task % parts_;
      for (const int i : {1, 2})
        all[i + 1] = rows_of(i, queries_of(task + parts_),
                             {part * keys_ / parts_, (part + 1) * keys_ / parts_});
    }
    return all;
  }

  void attend(Index task, Worker& worker) const {
    const Queries queries = queries_of(task);
    if (!worker.products) worker.products = Products::make(job_, pairs_);
    float* const room =
        worker.room.reserve(paired::kSlabHead + scorer_.room_floats()) + paired::kSlabHead;
    std::array<Running, kMostSlabs> running{};
    for (Running& slab : running) std::ranges::fill(slab.largest, -FLT_MAX);
    std::array<Fetch, 4> fetches = fetches_for(task, queries);
    auto fetch = fetches.begin();
    Products& products = worker.products->start(queries);
    const auto weigh = products.are_paired() ? own_.weigh_pairs : own_.weigh;
    for (Index first = 0; first < keys_; first += block_keys_) {
      if (first > 0) check_interruption();
      Range keys = {first, std::min(first + block_keys_, keys_)};
      scorer_.prepare(queries, keys, room);
      if (scorer_.has_mask()) {
        const Range visible = scorer_.visible(queries, keys, running.data(), room);
        if (visible.size() + kKeysWorthSkipping <= keys.size() && products.are_modest())
          keys = visible;
      }
      if (keys.empty()) continue;
      products.score(keys, room);
      float* const block = scorer_.apply(queries, keys.begin - first, keys.size(), room);
      for (Index slab = 0; slab < queries.slabs(); ++slab) {
        while (fetch->rows == 0 && fetch + 1 != fetches.end()) ++fetch;
        weigh({block + slab * kPerSlab, keys.size(), slab}, running[slab], *fetch);
      }
      products.add(keys, block, running.data());
    }
    finish(queries, running.data(), products);
  }

  void finish(const Queries& queries, const Running* running, Products& products) const {
    using Zeroed = ir::Scoring::Zeroed;
    const Zeroed zeroed = job_.node.scoring.zeroed;
    const Shape& strides = job_.result_strides();
    float* const out = result_of(queries);
    const float of_masked_row = zeroed == Zeroed::none ? NAN : 0;
    alignas(64) std::array<float, kMostSlabs * kCell> factors;
    for (Index slab = 0; slab < queries.slabs(); ++slab) {
      for (int lane = 0; lane < kCell; ++lane) {
        const float total = running[slab].total[lane];
        factors[slab * kCell + lane] = total == 0 ? of_masked_row : 1 / total;
      }
    }
    products.finish(factors.data(), out);
    for (Index row = 0; zeroed == Zeroed::all && row < queries.rows.size(); ++row) {
      if (std::isnan(factors[row])) weigh_with_zeros(queries, out + row * strides.end()[-2]);
    }
  }

  // That gives NaN where a value is not finite.
  void weigh_with_zeros(const Queries& queries, float* out) const {
    const Address values = job_.address(2) + start_in(job_, 2, queries);
    const Shape& strides = job_.strides(2);
    for (Index i = 0; i < job_.node.shape.back(); ++i) {
      float sum = 0;
      for (Index key = 0; key < keys_; ++key)
        sum += 0 * values[key * strides.end()[-2] + i * strides.back()];
      out[i * job_.result_strides().back()] = sum;
    }
  }

  Scorer scorer_;
  const OwnKernels& own_;
  Index queries_;
  Index keys_;
  bool pairs_;
  Index unit_;  // The queries that the micro-kernel takes at least.
  Index units_;
  Index parts_;  // Of a head's queries.
  Index tasks_;
  Index block_keys_;
  std::vector<Worker> workers_;
};

}  // namespace
}  // namespace attention

std::unique_ptr<Routine> make_attention(const Job& job) {
  return std::make_unique<attention::Attention>(job);
}

}  // namespace tailfuse::cpu
