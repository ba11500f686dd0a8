// A max-pool's gradient finds the maxima again, so the forward pass keeps no indices. A task owns
// some rows of the result, and goes through all windows that touch them.
#include "base/parallel.h"
#include "cpu/dispatch.h"
#include "cpu/routine/gradient/kernels.h"
#include "cpu/routine/gradient/operands.h"
#include "cpu/tile/nest.h"
#include "cpu/tile/offsets.h"

namespace tailfuse::cpu {
namespace {

class MaxPoolGradient final : public Routine {
 public:
  explicit MaxPoolGradient(const Job& job)
      : Routine(job),
        operands_(job_),
        kernel_(own_kernels<gradient::OwnKernels>(job.kernels).add_at_maxima),
        shape_(job.node.shape),
        sliding_(ir::sliding_of_layer(job.graph, job.node)),
        workers_(job.resources.threads()) {
    constexpr Index kFloatsPerTask = 1 << 15;
    constexpr Index kMostChannels = 128;
    const Attributes& at = job.node.attributes;
    const Index row = element_count(Shape(shape_.begin() + 3, shape_.end()));
    const Index least_rows = at.stride[0] * (at.window[0] > at.stride[0] ? 4 : 1);
    channels_ = std::clamp(round_up(kFloatsPerTask / (row * least_rows), kCell), Index{2} * kCell,
                           kMostChannels);
    rows_ = round_up(std::max(kFloatsPerTask / (row * channels_), least_rows), at.stride[0]);
  }

  void run() override {
    operands_.start_call();
    const Index bands = ceil_div(shape_[2], rows_);
    const Index blocks = ceil_div(shape_[1], channels_);
    parallel_for(shape_[0] * bands * blocks, job_.resources.threads(), [&](Index task, int worker) {
      const Arena::Use use(job_.resources.arenas[worker]);
      if (!workers_[worker]) workers_[worker] = std::make_unique<Worker>(operands_);
      const auto piece = [&](int axis, Index index, Index size) {
        return Range{index * size, std::min((index + 1) * size, shape_[axis])};
      };
      Box owned = {piece(0, task / blocks / bands, 1), piece(1, task % blocks, channels_),
                   piece(2, task / blocks % bands, rows_)};
      for (int axis = 3; axis < length(shape_); ++axis) owned[axis] = {0, shape_[axis]};
      run_task(owned, *workers_[worker]);
    });
  }

 private:
  struct Worker {
    explicit Worker(const gradient::Operands& operands) : x(operands, 0), g(operands, 1) {}

    gradient::Packer x;
    gradient::Packer g;
    Scratch result;
    std::array<Index, kMaxRank> counts{};  // Of the taps along each axis, as they are listed.
    std::vector<Index> taps;
  };

  void run_task(const Box& owned, Worker& worker) const {
    const int rank = length(shape_);
    Box windows = owned;
    for (int axis = 3; axis < rank; ++axis) windows[axis] = {0, sliding_[axis].output};
    const Sliding& down = sliding_[2];
    const Index reach = (down.kernel - 1) * down.dilation;
    windows[2] = {std::max<Index>(ceil_div(owned[2].begin + down.padding - reach, down.stride), 0),
                  std::min((owned[2].end - 1 + down.padding) / down.stride + 1, down.output)};
    Box read = owned;
    read[2].widen(down.input_range(windows[2]));

    const Index pitch = round_up(owned[1].size(), kCell);
    const gradient::Packed x = worker.x.read(read, pitch);
    float* const result = worker.result.reserve(x.floats);
    std::fill_n(result, x.floats, 0.0f);
    if (!windows[2].empty()) {
      const Index first = read[2].begin * x.strides[2];
      const float* g = worker.g.read(windows, pitch).data;
      std::array<Index, kMaxRank> counts{};
      worker.counts = {};
      const auto visit = [&](const auto& self, int axis, Index offset) -> void {
        if (axis < rank) {
          for (Index i = windows[axis].begin; i < windows[axis].end; ++i) {
            const Taps taps = sliding_[axis].taps(i);
            counts[axis] = taps.count;
            self(self, axis + 1, offset + taps.input * x.strides[axis]);
          }
          return;
        }
        if (counts != worker.counts) list_taps(counts, x.strides, worker);
        if (!worker.taps.empty()) {
          kernel_({x.data + offset, g, result + offset, worker.taps.data(), length(worker.taps),
                   pitch});
        }
        g += pitch;
      };
      visit(visit, 2, -first);
    }

    const Shape& strides = job_.result_strides();
    float* to = job_.result<float>();
    Nest nest;
    for (int level = 1; level <= rank; ++level) {
      const int axis = operands_.layout().axis_at(level % rank);
      to += owned[axis].begin * strides[axis];
      nest.push({owned[axis].size(), {strides[axis], axis == 1 ? 1 : x.strides[axis]}});
    }
    nest.copy(job_.kernels, to, result + (owned[2].begin - read[2].begin) * x.strides[2]);
  }

  void list_taps(const std::array<Index, kMaxRank>& counts, const Strides& strides,
                 Worker& worker) const {
    worker.counts = counts;
    worker.taps.assign(1, 0);
    for (int axis = length(shape_) - 1; axis >= 2; --axis)
      repeat(worker.taps, counts[axis], sliding_[axis].dilation * strides[axis]);
  }

  gradient::Operands operands_;
  void (*kernel_)(const gradient::PoolWindow&);
  const Shape& shape_;
  std::vector<Sliding> sliding_;
  Index channels_ = 0;  // Of a task,
  Index rows_ = 0;      // as are these.
  std::vector<std::unique_ptr<Worker>> workers_;
};

}  // namespace

std::unique_ptr<Routine> make_max_pool_gradient(const Job& job) {
  return std::make_unique<MaxPoolGradient>(job);
}

}  // namespace tailfuse::cpu
