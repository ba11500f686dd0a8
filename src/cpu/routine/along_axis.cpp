// Scans, argmax and argmin, and the reductions that tiles lack: all go along one axis in order.
// Each step waits for the one before, so several lines go at once.
#include "cpu/routine/walk.h"

namespace tailfuse::cpu {
namespace {

// A state has `next`, and then gives the result so far. Floats are summed in float64, and integers
// wrap.
template <class T, bool kMultiplies>
struct Total {
  using Result = T;
  using Wide = std::conditional_t<std::is_floating_point_v<T>, double, std::uint64_t>;

  void next(T x, Index) {
    total = kMultiplies ? total * static_cast<Wide>(x) : total + static_cast<Wide>(x);
  }
  T result() const { return static_cast<T>(total); }

  Wide total = kMultiplies ? 1 : 0;
};

// The first of the best, where NaN beats all.
template <class T, bool kLargest, bool kGivesPlace>
struct Best {
  using Result = std::conditional_t<kGivesPlace, Index, T>;
  using Limits = std::numeric_limits<T>;
  static constexpr T kTop = Limits::has_infinity ? Limits::infinity() : Limits::max();
  static constexpr T kBottom = Limits::has_infinity ? -kTop : Limits::min();

  void next(T x, Index k) {
    if (kLargest ? x <= best : x >= best) [[likely]]
      return;
    if (best == best) std::tie(best, place) = std::pair(x, k);  // NOLINT(misc-redundant-expression)
  }
  Result result() const {
    return kGivesPlace ? static_cast<Result>(place) : static_cast<Result>(best);
  }

  T best = kLargest ? kBottom : kTop;
  Index place = 0;
};

class AlongAxis final : public Routine {
 public:
  explicit AlongAxis(const Job& job) : Routine(job) {
    const Index axis = job.node.attributes.axes[0];
    Shape lines = job.operand(0).shape;
    extent_ = std::exchange(lines[axis], 1);
    in_stride_ = job.strides(0)[axis];
    out_stride_ = job.result_strides()[axis];
    walk_ = Walk(lines, std::array<Axes, 2>{job.strides(0), job.result_strides()});
  }

  void run() override {
    with_storage(job_.operand(0).dtype, [&]<class T>(T) {
      // clang-format off
      switch (job_.node.op) {
        case Op::cumsum:  return run_with<T, Total<T, false>, true>();
        case Op::cumprod: return run_with<T, Total<T, true>, true>();
        case Op::sum:     return run_with<T, Total<T, false>>();
        case Op::prod:    return run_with<T, Total<T, true>>();
        case Op::max:     return run_with<T, Best<T, true, false>>();
        case Op::min:     return run_with<T, Best<T, false, false>>();
        case Op::argmax:  return run_with<T, Best<T, true, true>>();
        default:          return run_with<T, Best<T, false, true>>();
      }
      // clang-format on
    });
  }

 private:
  static constexpr Index kFewLines = 4;      // Their states stay in registers.
  static constexpr Index kManyLines = 1024;  // They lie side by side.

  template <class T, class State, bool kScans = false>
  void run_with() const {
    const Index in_step = walk_.step(0);
    const Index out_step = walk_.step(1);
    const auto body = [&](const Walk::Offsets& at, Index count) {
      const T* in = job_.data<T>(0) + at[0];
      auto* out = job_.result<typename State::Result>() + at[1];
      const auto take = [&]<Index kRoom>(std::integral_constant<Index, kRoom>, auto lines) {
        std::array<State, kRoom> states;
        for (Index k = 0; k < extent_; ++k) {
          const T* const __restrict from = in + k * in_stride_;
          auto* const __restrict to = out + (kScans ? k * out_stride_ : 0);
          for (Index j = 0; j < lines; ++j) {
            states[j].next(from[j * in_step], k);
            if constexpr (kScans) to[j * out_step] = states[j].result();
          }
        }
        for (Index j = 0; !kScans && j < lines; ++j) out[j * out_step] = states[j].result();
        if (count > lines)
          std::tie(in, out) = std::pair(in + lines * in_step, out + lines * out_step);
        return Index{lines};
      };
      const std::integral_constant<Index, 1> one;
      const std::integral_constant<Index, kFewLines> few;
      while (count > kFewLines && std::abs(in_step) < std::abs(in_stride_))
        count -= take(std::integral_constant<Index, kManyLines>{}, std::min(count, kManyLines));
      while (count >= kFewLines) count -= take(few, few);
      while (count > 0) count -= take(one, one);
    };
    walk_.run(job_.resources.threads(), body, extent_);
  }

  Index extent_;
  Index in_stride_;
  Index out_stride_;
  Walk walk_;
};

}  // namespace

std::unique_ptr<Routine> make_along_axis(const Job& job) {
  return std::make_unique<AlongAxis>(job);
}

}  // namespace tailfuse::cpu
