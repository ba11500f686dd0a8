// The edges of the 16-bit formats. It includes all device code, so that the linters see that too.
#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>

#include "cuda/kernels/convolution.h"
#include "cuda/kernels/linear.h"
#include "cuda/kernels/reduction.h"
#include "cuda/kernels/store.h"

namespace tailfuse::cuda {
namespace {

TEST(Operands, ScalingPutsARowsLargestValueJustBelowTheTopOfFloat16) {
  for (const float largest : {1e-30f, 0.03f, 1.0f, 65504.0f, 3e38f}) {
    const float scale = row_scale<Rounding::even>(magnitude(largest));
    EXPECT_EQ(std::ilogb(largest * inverse_scale(scale)), 14) << largest;
    EXPECT_EQ(scale * inverse_scale(scale), 1) << largest;
  }
  EXPECT_TRUE(std::isnormal(inverse_scale(row_scale<Rounding::even>(0))));
  EXPECT_TRUE(std::isnan(row_scale<Rounding::none>(magnitude(FLT_MAX))));
}

TEST(Operands, OnlyTilesThatFloat16HoldsAreInRange) {
  for (const float largest : {0.0f, 0x1p-10f, 65504.0f})
    EXPECT_TRUE(is_in_range<Rounding::even>(magnitude(largest))) << largest;
  for (const float largest : {0x1p-11f, 65505.0f, INFINITY, NAN})
    EXPECT_FALSE(is_in_range<Rounding::even>(magnitude(largest))) << largest;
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
