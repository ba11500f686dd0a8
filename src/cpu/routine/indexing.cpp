// Reads or writes a tensor at computed indices. Each index is checked before it is used.
#include "ir/indexing.h"

#include "cpu/routine/walk.h"
#include "math/integers.h"

namespace tailfuse::cpu {
namespace {

class Indexer final : public Routine {
 public:
  explicit Indexer(const Job& job) : Routine(job), puts_(job.node.op == Op::index_put) {
    const ir::Indexing indexing(job.graph, job.node);
    const Shape& indexed = puts_ ? job.result_strides() : job.strides(0);
    std::vector<Axes> strides = {
        puts_ ? job.broadcast_strides(1, indexing.shape()) : Axes(job.result_strides()),
        indexing.in_indexed(indexed)};
    for (int i = ir::first_indices(job.node.op); i < length(job.node.operands); ++i) {
      const Index axis = indexing.axis_of(i);
      const Index extent = job.operand(0).shape[axis];
      picks_.push_back({i, axis, indexing.counts_from_end() ? -extent : 0, extent, indexed[axis],
                        job.operand(i).dtype == Dtype::int64});
      strides.push_back(indexing.in_indices(i, job.strides(i)));
    }
    walk_ = Walk(indexing.shape(), strides,
                 puts_ ? Walk::Order::row_major : Walk::Order::of_first_tensor);
    for (int p = 0; p < length(picks_); ++p)
      (walk_.step(2 + p) == 0 ? steady_ : changing_).push_back(p);
    if (puts_) copy_ = make_cast(job);
  }

  void run() override {
    const auto move = [&]<class T>(T) { puts_ ? put<T>() : read<T>(); };
    has_16_bits(job_.node.dtype) ? move(std::uint16_t{}) : with_storage(job_.node.dtype, move);
  }

 private:
  struct Pick {
    int operand;
    Index axis;
    Index least;
    Index extent;
    Index stride;
    bool is_wide;
  };

  [[noreturn, gnu::noinline]] void reject(const Pick& pick, Index index) const {
    job_.reject("index ", index, " is out of range for axis ", pick.axis, ", which has ",
                pick.extent, pick.extent == 1 ? " element" : " elements");
  }

  Index along(const Pick& pick, Index index) const {
    if (index < pick.least || index >= pick.extent) reject(pick, index);
    return (index < 0 ? index + pick.extent : index) * pick.stride;
  }

  Index pick_at(int p, const Walk::Offsets& at, Index j) const {
    const Pick& pick = picks_[p];
    const Index own = at[2 + p] + j * walk_.step(2 + p);
    return along(pick, pick.is_wide ? job_.data<Index>(pick.operand)[own]
                                    : job_.data<std::int32_t>(pick.operand)[own]);
  }

  // Where a run lies in the indexed tensor, but for the indices that change along it.
  Index start(const Walk::Offsets& at) const {
    Index offset = at[1];
    for (const int p : steady_) offset += pick_at(p, at, 0);
    return offset;
  }

  // Element j, from there.
  Index place(const Walk::Offsets& at, Index j) const {
    Index offset = j * walk_.step(1);
    for (const int p : changing_) offset += pick_at(p, at, j);
    return offset;
  }

  template <class T>
  void read() const {
    walk_.run(job_.resources.threads(), [&](const Walk::Offsets& at, Index count) {
      T* const out = job_.result<T>() + at[0];
      const T* const x = job_.data<T>(0) + start(at);
      const Index out_step = walk_.step(0);
      const Index in_step = walk_.step(1);
      if (changing_.empty() && out_step == 1 && in_step == 1) {
        std::copy_n(x, count, out);
      } else if (changing_.empty()) {
        for (Index j = 0; j < count; ++j) out[j * out_step] = x[j * in_step];
      } else if (const int p = changing_[0]; changing_.size() == 1 && picks_[p].is_wide) {
        const Pick pick = picks_[p];
        const Index* const ids = job_.data<Index>(pick.operand) + at[2 + p];
        const Index ids_step = walk_.step(2 + p);
        for (Index j = 0; j < count; ++j)
          out[j * out_step] = x[j * in_step + along(pick, ids[j * ids_step])];
      } else {
        for (Index j = 0; j < count; ++j) out[j * out_step] = x[place(at, j)];
      }
    });
  }

  // Indices may repeat, so one thread writes them in order.
  template <class T>
  void put() const {
    copy_->run();
    const bool accumulates = job_.node.attributes.accumulate;
    T* const out = job_.result<T>();
    walk_.run_in_order([&](const Walk::Offsets& at, Index count) {
      const T* const values = job_.data<T>(1) + at[0];
      const Index row = start(at);
      for (Index j = 0; j < count; ++j) {
        T& to = out[row + place(at, j)];
        const T value = values[j * walk_.step(0)];
        if constexpr (std::is_floating_point_v<T>) {
          to = accumulates ? to + value : value;
        } else {
          to = static_cast<T>(math::integers::add(accumulates ? to : 0, value));
        }
      }
    });
  }

  bool puts_;
  std::vector<Pick> picks_;
  std::vector<int> steady_;    // Those that are the same all along a run,
  std::vector<int> changing_;  // and the others.
  Walk walk_;
  std::unique_ptr<Routine> copy_;
};

}  // namespace

std::unique_ptr<Routine> make_indexing(const Job& job) { return std::make_unique<Indexer>(job); }

}  // namespace tailfuse::cpu
