// Linear or cubic interpolation along one axis. Places and weights are worked out in float64.
#include <cmath>

#include "cpu/routine/walk.h"

namespace tailfuse::cpu {
namespace {

template <int kTaps>
class Interpolation final : public Routine {
 public:
  explicit Interpolation(const Job& job) : Routine(job) {
    const Attributes& at = job.node.attributes;
    const Index axis = at.axes[0];
    Shape lines = job.operand(0).shape;
    const Index inputs = std::exchange(lines[axis], 1);
    const Index outputs = at.shape[0];
    out_stride_ = job.result_strides()[axis];
    walk_ = Walk(lines, std::array<Axes, 2>{job.result_strides(), job.strides(0)});
    const double spacing = at.align_corners
                               ? real(inputs - 1) / real(std::max<Index>(outputs - 1, 1))
                           : at.scale.empty() ? real(inputs) / real(outputs)
                                              : 1 / at.scale[0];
    const double centre = at.align_corners ? 0 : 0.5;
    blends_.resize(outputs);
    for (Index i = 0; i < outputs; ++i) {
      const double place =
          std::clamp((real(i) + centre) * spacing - centre, kTaps == 2 ? 0.0 : -1.0, real(inputs));
      const Index first = static_cast<Index>(std::floor(place)) - (kTaps / 2 - 1);
      for (int tap = 0; tap < kTaps; ++tap) {
        blends_[i].offsets[tap] =
            std::clamp<Index>(first + tap, 0, inputs - 1) * job.strides(0)[axis];
        blends_[i].weights[tap] = static_cast<float>(weight(std::abs(place - real(first + tap))));
      }
    }
  }

  void run() override {
    const Index out_step = walk_.step(0);
    const Index in_step = walk_.step(1);
    const auto body = [&](const Walk::Offsets& at, Index count) {
      float* const __restrict out = job_.result<float>() + at[0];
      const float* const __restrict in = job_.data<float>(0) + at[1];
      // Several lines share each look at the table.
      const Index at_once = std::abs(out_step) < std::abs(out_stride_) ? count : 4;
      for (Index first = 0; first < count; first += at_once) {
        const Index end = std::min(first + at_once, count);
        for (Index i = 0; i < length(blends_); ++i) {
          const Blend blend = blends_[i];
          float* const __restrict to = out + i * out_stride_;
          if (out_step == 1 && in_step == 1) {
            for (Index j = first; j < end; ++j) to[j] = blend.of(in + j);
          } else {
            for (Index j = first; j < end; ++j) to[j * out_step] = blend.of(in + j * in_step);
          }
        }
      }
    };
    walk_.run(job_.resources.threads(), body, length(blends_));
  }

 private:
  struct Blend {
    float of(const float* line) const {
      float sum = weights[0] * line[offsets[0]];
      for (int tap = 1; tap < kTaps; ++tap) sum += weights[tap] * line[offsets[tap]];
      return sum;
    }

    std::array<Index, kTaps> offsets;
    std::array<float, kTaps> weights;
  };

  static double weight(double d) {
    constexpr double kA = -0.75;  // Of Keys' cubic kernel, as in PyTorch.
    if (kTaps == 2) return 1 - d;
    return d <= 1 ? ((kA + 2) * d - (kA + 3)) * d * d + 1 : (((d - 5) * d + 8) * d - 4) * kA;
  }

  Index out_stride_;
  std::vector<Blend> blends_;
  Walk walk_;
};

}  // namespace

std::unique_ptr<Routine> make_interpolation(const Job& job) {
  if (job.node.attributes.window[0] == 2) return std::make_unique<Interpolation<2>>(job);
  return std::make_unique<Interpolation<4>>(job);
}

}  // namespace tailfuse::cpu
