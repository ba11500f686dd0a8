// Holds each formula to the error that its comment states, over all of float32: every
// TAILFUSE_MATH_STRIDE-th bit pattern, and the special values.
#include <gtest/gtest.h>

#include <bit>
#include <cfloat>
#include <cmath>
#include <sstream>

#include "base/parallel.h"
#include "cuda/jit/embedded.h"
#include "reference/reference.h"
#include "support/harness.h"

namespace tailfuse::testing {
namespace {

using ir::Op;

constexpr double kOneRounding = 0.5;

struct Claim {
  Op op;
  double ulps = kOneRounding;
  double floor = 0;  // An error this small passes, however many ulps it is.
};

// Reads "Error: 5 ulp" or "Error: 5 ulp, or 1e-8 ..." above the op's formula, in the copy of
// src/math that the library carries.
Claim stated_claim(const ir::OpInfo& row) {
  Claim claim{row.op};
  for (const cuda::EmbeddedHeader& header : cuda::embedded_headers()) {
    const std::string text(header.text);
    const std::size_t formula = text.find(concat("TAILFUSE_INLINE V ", row.name, "("));
    if (formula == std::string::npos) continue;
    const std::size_t statement = text.find("Error: ", text.rfind("\n\n", formula));
    if (statement > formula) continue;
    std::istringstream words(text.substr(statement, formula - statement));
    std::string label, unit, next;
    words >> label >> claim.ulps >> unit >> next;
    if (next == "or") words >> claim.floor;
  }
  return claim;
}

// One for each pointwise op that users may apply, and for the private one that rounds often.
std::vector<Claim> stated_claims() {
  std::vector<Claim> claims;
  for (const ir::OpInfo& row : ir::all_ops()) {
    if (static_cast<int>(row.op) < cpu::kMapOpCount &&
        (ir::find_op(row.name) || row.op == Op::gelu_slope))
      claims.push_back(stated_claim(row));
  }
  return claims;
}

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
  constexpr float kSecond = 1;  // The further operands, for which errors are stated.
  constexpr float kThird = 20;
  const Claim claim = GetParam();
  const Index stride = from_environment("TAILFUSE_MATH_STRIDE", 8191);
  const int threads = thread_count(0);
  const auto kernels = all_kernels();
  std::vector<std::pair<double, float>> worst(threads);
  parallel_for(ceil_div(Index{1} << 32, stride * kBatch), threads, [&](Index batch, int worker) {
    std::vector<float> x = kSpecial;
    for (Index i = 0; i < kBatch; ++i)
      x.push_back(std::bit_cast<float>(static_cast<std::uint32_t>((batch * kBatch + i) * stride)));
    std::vector<double> exact(x.size());
    std::ranges::transform(x, exact.begin(), [&](float each) {
      return reference::pointwise(claim.op, each, kSecond, kThird);
    });
    std::pair<double, float> most = worst[worker];
    for (const cpu::Kernels* each : kernels) {
      const std::vector<float> y = apply(*each, claim.op, x, kSecond, kThird);
      for (int i = 0; i < length(x); ++i) {
        if (const double error = ulps(y[i], exact[i], claim.floor); error > most.first)
          most = {error, x[i]};
      }
    }
    worst[worker] = most;
  });
  const auto [error, x] = std::ranges::max(worst, {}, &std::pair<double, float>::first);
  std::cout << ir::info(claim.op).name << ": " << error << " ulp at " << x << ", of " << claim.ulps
            << " or " << claim.floor << " stated\n";
  EXPECT_LE(error, claim.ulps) << "at " << x;
}

INSTANTIATE_TEST_SUITE_P(Math, Formula, ::testing::ValuesIn(stated_claims()), [](const auto& each) {
  return std::string(ir::info(each.param.op).name);
});

TEST(Formula, PowersAndQuotientsHoldForAnySecondOperand) {
  Random random(1);
  const auto number = [&](int octaves) {
    const auto exponent = static_cast<int>(random.between(-octaves, octaves));
    return static_cast<float>(std::ldexp(random.signed_unit(), exponent));
  };
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<float> x = kSpecial;
    while (x.size() < 256) x.push_back(random.one_in(4) ? std::round(number(8)) : number(40));
    const float y = trial < length(kSpecial) ? kSpecial[trial]
                    : trial % 2 == 0         ? number(5)
                                             : std::round(number(5));
    for (const Op op : {Op::pow, Op::fmod, Op::remainder, Op::floor_divide}) {
      for (const cpu::Kernels* kernels : all_kernels()) {
        const std::vector<float> got = apply(*kernels, op, x, y, 0);
        for (int i = 0; i < length(x); ++i) {
          ASSERT_LE(ulps(got[i], reference::pointwise(op, x[i], y), 0),
                    op == Op::floor_divide ? 2 : 1)
              << ir::info(op).name << '(' << x[i] << ", " << y << ") on " << kernels->name;
        }
      }
    }
  }
}

TEST(Formula, ExactOpsRoundOnceOnAllSpecialValues) {
  for (const Claim& claim : stated_claims()) {
    if (claim.ulps > kOneRounding) continue;
    const Op op = claim.op;
    for (const cpu::Kernels* kernels : all_kernels()) {
      for (const float a : kSpecial) {
        for (const float b : {-1.0f, 2.0f, INFINITY, NAN}) {
          const std::vector<float> y = apply(*kernels, op, kSpecial, a, b);
          for (int i = 0; i < length(y); ++i) {
            ASSERT_LE(ulps(y[i], reference::pointwise(op, kSpecial[i], a, b), 0), kOneRounding)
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
