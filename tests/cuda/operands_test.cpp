// The edges of the 16-bit formats. It includes all device code, so that the linters see that too.
#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>

#include "cuda/kernels/convolution.h"
#include "cuda/kernels/depthwise.h"
#include "cuda/kernels/linear.h"
#include "cuda/kernels/rows.h"
#include "cuda/kernels/store.h"

namespace tailfuse::cuda {
namespace {

TEST(Operands, ScalingPutsARowsLargestValueJustBelowTheTopOfFloat16) {
  for (const float largest : {1e-30f, 0.03f, 1.0f, 65504.0f, 7e22f}) {
    const float scale = row_scale<false>(magnitude(largest));
    EXPECT_EQ(std::ilogb(largest * inverse_scale(scale)), 14) << largest;
    EXPECT_EQ(scale * inverse_scale(scale), 1) << largest;
  }
  EXPECT_TRUE(std::isnormal(inverse_scale(row_scale<false>(0))));
  EXPECT_TRUE(std::isnan(row_scale<false>(magnitude(1e23f))));
  EXPECT_TRUE(std::isnan(row_scale<true>(magnitude(FLT_MAX))));
}

TEST(Operands, OnlyChunksThatFloat16HoldsAreInRange) {
  for (const float largest : {0x1p-10f, 65504.0f})
    EXPECT_TRUE(is_in_range<false>(emulator::to_half(largest))) << largest;
  for (const float largest : {0.0f, 0x1p-11f, 65520.0f, INFINITY, NAN})
    EXPECT_FALSE(is_in_range<false>(emulator::to_half(largest))) << largest;
}

TEST(Operands, AChunksScaleBringsItIntoRange) {
  for (int exponent = -49; exponent < 71; ++exponent) {
    const float largest = std::ldexp(1.9999f, exponent);
    const float scaled = largest * inverse_scale(chunk_scale(magnitude(largest)));
    EXPECT_TRUE(scaled >= 128 && is_in_range<false>(emulator::to_half(scaled))) << exponent;
  }
  for (const float largest : {0x1p-50f, 0x1p71f})
    EXPECT_TRUE(std::isnan(chunk_scale(magnitude(largest)))) << largest;
}

// With exact ex2 and rcp. A GPU's add 2 ulp and 1 ulp.
TEST(Activations, KeepTheirRelativeErrorNearZeroAndTheirLimits) {
  const auto expect_near = [](const char* name, Real (*ours)(Real), double (*exact)(double),
                              double floor) {
    for (int step = -30 * 64; step < 5 * 64; ++step) {
      for (const float sign : {-1.0f, 1.0f}) {
        const float x = sign * std::exp2(static_cast<float>(step) / 64);
        ASSERT_NEAR(ours(x).value, exact(x), 4e-6 * std::abs(exact(x)) + floor) << name << x;
      }
    }
    for (const float x : {-INFINITY, INFINITY, NAN}) {
      const float got = ours(x).value;
      EXPECT_TRUE(std::isnan(exact(x)) ? std::isnan(got) : got == exact(x)) << name << x;
    }
  };
  expect_near("tanh", ops::tanh<Real>, [](double x) { return std::tanh(x); }, 0);
  expect_near("exp", ops::exp<Real>, [](double x) { return std::exp(x); }, 0);
  expect_near("silu", ops::silu<Real>, [](double x) { return x / (1 + std::exp(-x)); }, 0);
  expect_near(
      "mish", ops::mish<Real>, [](double x) { return x * std::tanh(std::log1p(std::exp(x))); }, 0);
  expect_near(
      "gelu", ops::gelu<Real>, [](double x) { return x * std::erfc(-x / std::sqrt(2)) / 2; }, 2e-7);
}

TEST(Operands, TheEmulatorRoundsToFloat16AsTheStandardDoes) {
  const std::vector<std::pair<float, unsigned>> cases = {
      {1, 0x3C00},        {-2, 0xC000},       {1 + 0x1p-11f, 0x3C00}, {1 + 0x3p-11f, 0x3C02},
      {65504, 0x7BFF},    {65519, 0x7BFF},    {65520, 0x7C00},        {0x1p-14f, 0x0400},
      {0x1p-24f, 0x0001}, {0x1p-25f, 0x0000}, {0x3p-25f, 0x0002},     {2 - 0x1p-12f, 0x4000}};
  for (const auto& [x, bits] : cases) EXPECT_EQ(emulator::to_half(x), bits) << x;
}

}  // namespace
}  // namespace tailfuse::cuda
