// Masks, indexing, scans and interpolation, between floats.
#include <gtest/gtest.h>

#include <cmath>

#include "support/harness.h"

namespace tailfuse::testing {
namespace {

// With `i` in [-3, 3] and `n` in [0, 3].
void expect_with_indices(const std::string& rest) {
  expect_matches_reference(concat(R"(
    x = input f32[4, 5, 6]
    a = input f32[2, 3, 4]
    wide = mul(a, 1.9)
    i = cast(wide, dtype=i64)
    size = abs(i)
    n = cast(size, dtype=i32)
    first = slice(n, shape=[1, 1, 4])
    row = reshape(first, shape=[4])
    )",
                                  rest, "\nout = cast(y, dtype=f32)\nreturn out"));
}

TEST(Routines, ReadByIndex) {
  for (const char* rest :
       {"t = reshape(x, shape=[4, 30])\ny = embedding(t, n)", "y = index_select(x, row, axes=1)",
        "y = index_select(x, row, axes=-1)", "y = gather(x, n, axes=1)", "y = gather(n, n, axes=2)",
        "y = index(x, i, axes=0)", "y = index(x, i, row, axes=1)",
        "y = index(x, row, i, n, axes=0)", "j = max(n)\ny = index(row, j, axes=0)"})
    expect_with_indices(rest);
}

TEST(Routines, WriteByIndexInOrder) {
  for (const char* rest :
       {"y = index_put(x, a, i, row, n, axes=0)",
        "v = reshape(a, shape=[4, 6])\ny = index_put(x, v, row, axes=1, accumulate=true)",
        "y = index_put(row, n, i, axes=0, accumulate=true)"}) {
    expect_with_indices(rest);
  }
}

TEST(Routines, GoAlongAnyAxis) {
  for (const char* op : {"cumsum", "cumprod", "prod", "sum", "max", "min", "argmax", "argmin"}) {
    for (const int axis : {0, 1, 2}) {
      for (const char* operand : {"x", "i"})
        expect_with_indices(concat("y = ", op, "(", operand, ", axes=", axis, ")"));
    }
  }
  expect_with_indices("y = prod(x, axes=[0, 2], keepdim=true)");
  expect_with_indices("b = greater(i, 2)\ny = max(b)");
}

TEST(Routines, TheFirstNanIsTheLargestAndTheLeast) {
  for (const char* op : {"argmax", "argmin"}) {
    expect_matches_reference(
        concat("x = input f32[9, 9]\ni = ", op, "(x, axes=1)\ny = cast(i, dtype=f32)\nreturn y"),
        [](Arrays& arrays) {
          for (Index i = 0; i < 9; ++i)
            std::tie(arrays[0][i], arrays[0][9 + i]) = std::pair(-INFINITY, INFINITY);
          arrays[0][21] = arrays[0][24] = NAN;
        });
  }
}

TEST(Routines, MoveAndMaskAnyType) {
  for (const char* operand : {"x", "n"}) {
    for (const char* rest : {"triu(@)", "tril(@, diagonal=-1)", "triu(@, diagonal=9)",
                             "flip(@, axes=[0, 2])", "roll(@, shift=[-7, 3], axes=[2, 1])"}) {
      std::string call = rest;
      expect_with_indices("y = " + call.replace(call.find('@'), 1, operand));
    }
  }
}

TEST(Routines, InterpolateUpAndDown) {
  for (const char* op : {"upsample_linear", "upsample_cubic"}) {
    for (const char* attributes :
         {"shape=[11, 4]", "shape=[5, 13], align_corners=true", "shape=[1]",
          "shape=[7, 10], scale=[1.5, 1.7]", "shape=[1, 1], align_corners=true"})
      expect_with_indices(concat("y = ", op, "(x, ", attributes, ")"));
  }
}

TEST(Masks, ArithmeticBeforeAStepRoundsAsWritten) {
  expect_matches_reference("x = input f32[200]\nq = div(x, 41)\ny = floor(q)\nreturn y",
                           [](Arrays& arrays) {
                             for (Index i = 0; i < arrays[0].size(); ++i)
                               arrays[0][i] = static_cast<float>(41 * i);
                           });
}

TEST(Masks, OfFloatsAndPositionsFuseWithTheirContraction) {
  const std::string text = R"(
    x = input f32[40, 8]
    w = param f32[33, 8]
    y = linear(x, w)
    low = greater(y, -1)
    high = less_equal(y, 1)
    inside = bitwise_and(low, high)
    outside = bitwise_not(inside)
    chosen = where(outside, 0.5, y)
    count = cast(low, dtype=f32)
    both = add(chosen, count)
    out = tril(both)
    return out)";
  expect_matches_reference(text);
  const std::string plan = compile(Graph::parse(text)).explain();
  EXPECT_EQ(plan.find("stage", plan.find("linear(")), std::string::npos) << plan;
}

}  // namespace
}  // namespace tailfuse::testing
