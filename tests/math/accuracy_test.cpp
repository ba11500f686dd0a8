// Holds each formula to the error that its comment states, over all of float32: every
// TAILFUSE_MATH_STRIDE-th bit pattern, and the special values.
#include <gtest/gtest.h>

#include <bit>
#include <cfloat>
#include <cmath>

#include "base/parallel.h"
#include "reference/reference.h"
#include "support/harness.h"

namespace tailfuse::testing {
namespace {

using ir::Op;

struct Claim {
  Op op;
  double ulps;
  double floor = 0;  // An error this small passes, however many ulps it is.
  float a = 0;
  float b = 0;
};

const std::vector<float> kSpecial = {
    0.0f,         -0.0f, 1,     -1,      3,        -3,       FLT_MIN,   -FLT_MIN,
    FLT_TRUE_MIN, 20,    88.7f, FLT_MAX, -FLT_MAX, INFINITY, -INFINITY, NAN};

double ulps(float got, double exact, double floor) {
  const auto rounded = static_cast<float>(exact);
  if (std::isnan(got) || std::isnan(exact))
    return std::isnan(got) && std::isnan(exact) ? 0 : INFINITY;
  if (std::isinf(got) || std::isinf(rounded)) return got == rounded ? 0 : INFINITY;
  const double error = std::abs(got - exact);
  const auto binade =
      std::bit_cast<double>(std::bit_cast<std::uint64_t>(exact) & (0x7FFULL << 52U));
  return error <= floor ? 0 : error / std::max<double>(binade * FLT_EPSILON, FLT_TRUE_MIN);
}

std::vector<float> apply(const cpu::Kernels& kernels, Op op, const std::vector<float>& x, float a,
                         float b) {
  std::vector<float> y(x.size());
  const std::vector<float> first(cpu::kCell, a);
  const std::vector<float> second(cpu::kCell, b);
  kernels.map[static_cast<int>(op)]({.out = y.data(),
                                     .in = {x.data(), first.data(), second.data()},
                                     .inner = {length(x) / cpu::kCell, {cpu::kCell, cpu::kCell}}});
  return y;
}

class Formula : public ::testing::TestWithParam<Claim> {};

TEST_P(Formula, StaysWithinItsStatedError) {
  constexpr Index kBatch = 4096;
  const Claim claim = GetParam();
  const Index stride = setting("TAILFUSE_MATH_STRIDE", 8191);
  const int threads = thread_count(0);
  const auto kernels = all_kernels();
  std::vector<std::pair<double, float>> worst(threads);
  parallel_for(ceil_div(Index{1} << 32, stride * kBatch), threads, [&](Index batch, int worker) {
    std::vector<float> x = kSpecial;
    for (Index i = 0; i < kBatch; ++i)
      x.push_back(std::bit_cast<float>(static_cast<std::uint32_t>((batch * kBatch + i) * stride)));
    std::vector<double> exact(x.size());
    std::ranges::transform(x, exact.begin(), [&](float each) {
      return reference::pointwise(claim.op, each, claim.a, claim.b);
    });
    std::pair<double, float> most = worst[worker];
    for (const cpu::Kernels* each : kernels) {
      const std::vector<float> y = apply(*each, claim.op, x, claim.a, claim.b);
      for (int i = 0; i < length(x); ++i) {
        if (const double error = ulps(y[i], exact[i], claim.floor); error > most.first)
          most = {error, x[i]};
      }
    }
    worst[worker] = most;
  });
  const auto [error, x] = std::ranges::max(worst, {}, &std::pair<double, float>::first);
  std::cout << ir::info(claim.op).name << ": " << error << " ulp at " << x << '\n';
  EXPECT_LE(error, claim.ulps) << "at " << x;
}

INSTANTIATE_TEST_SUITE_P(
    Math, Formula,
    ::testing::Values(Claim{Op::sqrt, 0.5}, Claim{Op::rsqrt, 1.5}, Claim{Op::exp, 1.5},
                      Claim{Op::log, 1.5}, Claim{Op::hardsigmoid, 2}, Claim{Op::hardswish, 3},
                      Claim{Op::sigmoid, 5, 1e-8}, Claim{Op::silu, 4, 5e-8}, Claim{Op::tanh, 4},
                      Claim{Op::elu, 3, 0, 1}, Claim{Op::softplus, 3, 0, 1, 20},
                      Claim{Op::mish, 6, 5e-8}, Claim{Op::gelu, 4, 1.5e-7},
                      Claim{Op::gelu_tanh, 5, 5e-8}),
    [](const auto& each) { return std::string(ir::info(each.param.op).name); });

TEST(Formula, ExactOpsRoundOnceOnAllSpecialValues) {
  for (const Op op :
       {Op::copy, Op::neg, Op::abs, Op::relu, Op::add, Op::sub, Op::mul, Op::div, Op::minimum,
        Op::maximum, Op::leaky_relu, Op::clamp, Op::hardshrink, Op::threshold}) {
    for (const cpu::Kernels* kernels : all_kernels()) {
      for (const float a : kSpecial) {
        for (const float b : {-1.0f, 2.0f, INFINITY, NAN}) {
          const std::vector<float> y = apply(*kernels, op, kSpecial, a, b);
          for (int i = 0; i < length(y); ++i) {
            ASSERT_LE(ulps(y[i], reference::pointwise(op, kSpecial[i], a, b), 0), 0.5)
                << ir::info(op).name << '(' << kSpecial[i] << ", " << a << ", " << b << ") on "
                << kernels->name;
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace tailfuse::testing
