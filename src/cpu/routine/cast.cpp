// Copies a tensor into one of any type.
#include "cpu/routine/walk.h"
#include "math/integers.h"

namespace tailfuse::cpu {
namespace {

// With kTests, either side is a bool.
template <class To, bool kTests, class From>
To converted(From x) {
  if constexpr (kTests) {
    return x != 0 ? 1 : 0;
  } else if constexpr (std::is_floating_point_v<From> && !std::is_floating_point_v<To>) {
    return static_cast<To>(math::integers::from_float(x, sizeof(To) == 4 ? 32 : 64));
  } else {
    return static_cast<To>(x);
  }
}

class Cast final : public Routine {
 public:
  explicit Cast(const Job& job)
      : Routine(job),
        walk_(job.node.shape, std::array<Axes, 2>{job.result_strides(), job.strides(0)}) {}

  void run() override {
    const Dtype from = job_.operand(0).dtype;
    // A tile converts to 16 bits and from them, so this is a copy.
    if (has_16_bits(from)) return convert<std::uint16_t, std::uint16_t, false>();
    with_storage(job_.node.dtype, [&]<class To>(To) {
      with_storage(from, [&]<class From>(From) {
        if constexpr (sizeof(To) == 1 || sizeof(From) == 1) {
          if (from == Dtype::boolean || job_.node.dtype == Dtype::boolean)
            return convert<To, From, true>();
        }
        convert<To, From, false>();
      });
    });
  }

 private:
  template <class To, class From, bool kTests>
  void convert() const {
    walk_.run(job_.resources.threads(), [&](const Walk::Offsets& at, Index count) {
      To* const __restrict out = job_.result<To>() + at[0];
      const From* const __restrict in = job_.data<From>(0) + at[1];
      const Index out_step = walk_.step(0);
      const Index in_step = walk_.step(1);
      if (out_step == 1 && in_step == 1) {
        for (Index i = 0; i < count; ++i) out[i] = converted<To, kTests>(in[i]);
      } else {
        for (Index i = 0; i < count; ++i)
          out[i * out_step] = converted<To, kTests>(in[i * in_step]);
      }
    });
  }

  Walk walk_;
};

}  // namespace

std::unique_ptr<Routine> make_cast(const Job& job) { return std::make_unique<Cast>(job); }

}  // namespace tailfuse::cpu
