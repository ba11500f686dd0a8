// The gradient of a convolution's weights. The shares of each pane are added in their order.
//
// Winograd's error follows the size of the terms, and the tolerance that of their sums. So where
// the terms cancel too far, or a sum is not finite, the direct method runs after it.
#include <cmath>

#include "base/parallel.h"
#include "cpu/dispatch.h"
#include "cpu/routine/gradient/pane_sum.h"
#include "cpu/tile/nest.h"

namespace tailfuse::cpu {
namespace {

using gradient::PaneSum, gradient::WeightPlan;

class WeightGradient final : public Routine {
 public:
  explicit WeightGradient(const Job& job)
      : Routine(job),
        kernels_(own_kernels<gradient::OwnKernels>(job.kernels)),
        operands_(job_),
        plan_(job.plan, job.node),
        workers_(job.resources.threads()) {}

  void run() override {
    // Its error is about 1e-6 of what terms with random signs would sum to.
    constexpr double kMostCancelling = 20;
    operands_.start_call();
    const Squares squares = sum(plan_);
    const bool holds = std::isfinite(squares.found) &&
                       squares.expected <= kMostCancelling * kMostCancelling * squares.found;
    if (plan_.is_fast() && !holds) sum(WeightPlan(job_.plan, job_.node, false));
  }

 private:
  struct Squares {
    double expected = 0;
    double found = 0;
  };
  struct Worker {
    PaneSum sum;
    Scratch sums{};
  };

  Squares sum(const WeightPlan& plan) {
    const Index floats = PaneSum::floats(plan);
    const Index panes = plan.panes();
    const Index chunks = plan.chunks();
    const int threads = job_.resources.threads();
    float* const shares =
        plan.shares > 1 ? job_.resources.arenas[0].take(panes * plan.shares * floats) : nullptr;
    squares_.assign(panes * plan.shares, {});
    parallel_for(length(squares_), threads, [&](Index task, int worker) {
      const Arena::Use use(job_.resources.arenas[worker]);
      auto& own = workers_[worker];
      if (!own) own.reset(new Worker{{operands_, kernels_}});
      const Index share = task / panes;
      const WeightPlan::Pane pane = plan.pane(task % panes);
      float* const sums = shares != nullptr ? shares + task * floats : own->sums.reserve(floats);
      const Range part = {share * chunks / plan.shares, (share + 1) * chunks / plan.shares};
      squares_[task].expected = own->sum.run(plan, pane, part, sums);
      if (shares == nullptr) squares_[task].found = store(plan, pane, sums);
    });
    if (shares != nullptr) {
      parallel_for(panes, threads, [&](Index pane, int) {
        float* const sums = shares + pane * floats;
        for (Index share = 1; share < plan.shares; ++share) {
          job_.kernels.map[static_cast<int>(Op::add)](
              {.out = sums,
               .in = {sums, sums + share * panes * floats},
               .inner = {floats / kCell, {kCell, kCell, kCell}}});
        }
        squares_[pane].found = store(plan, plan.pane(pane), sums);
      });
    }
    Squares total;
    for (const auto [expected, found] : squares_)
      total = {total.expected + expected, total.found + found};
    return total;
  }

  // Returns the sum of the squares, if the plan is fast.
  double store(const WeightPlan& plan, WeightPlan::Pane pane, const float* sums) const {
    const Shape& shape = job_.node.shape;
    const Shape& strides = job_.result_strides();
    const Index pitch = WeightPlan::pitch(plan.pane_out);
    const Index per_channel = plan.is_lanewise ? 0 : plan.taps * pitch;
    const Index ins = std::min(pane.in.size(), plan.depth);
    const Index outs = std::min(pane.out.size(), plan.group_channels);
    Nest nest;
    nest.push({pane.out.size() / outs, {outs * strides[0], ins * per_channel + outs}});
    nest.push({ins, {strides[1], per_channel}});
    Index per_tap = plan.taps * pitch;
    for (int axis = 2; axis < length(shape); ++axis)
      nest.push({shape[axis], {strides[axis], per_tap /= plan.axes[axis].taps()}});
    nest.push({outs, {strides[0], 1}});
    nest.copy(job_.kernels,
              job_.result<float>() + pane.out.begin * strides[0] +
                  pane.in.begin % plan.depth * strides[1],
              sums);
    if (!plan.is_fast()) return 0;
    return kernels_.sum_squares(sums, pane.in.size() * plan.taps, pitch, pane.out.size());
  }

  const gradient::OwnKernels& kernels_;
  gradient::Operands operands_;
  WeightPlan plan_;
  std::vector<std::unique_ptr<Worker>> workers_;
  std::vector<Squares> squares_;  // For each task.
};

}  // namespace

std::unique_ptr<Routine> make_weight_gradient(const Job& job) {
  return std::make_unique<WeightGradient>(job);
}

}  // namespace tailfuse::cpu
