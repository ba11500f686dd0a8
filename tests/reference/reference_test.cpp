// Values worked out on paper. tests/python compares the reference with PyTorch at large.
#include <gtest/gtest.h>

#include "ir/text_form.h"
#include "support/harness.h"

namespace tailfuse::testing {
namespace {

using Values = std::vector<Exact>;

// Every source counts 1, 2, 3, ...
Values on_counting_inputs(const std::string& text) {
  const ir::Graph graph = ir::parse(text + "\nreturn y", "test");
  Random random(0);
  Arrays inputs = random_inputs(graph, random);
  for (Array& input : inputs) {
    for (Index i = 0; i < input.size(); ++i) input[i] = static_cast<float>(i + 1);
  }
  return reference_outputs(graph, inputs)[0];
}

TEST(Reference, Convolutions) {
  const std::string sources = "x = input f32[1, 1, 3]\nw = param f32[1, 1, 2]\n";
  EXPECT_EQ(on_counting_inputs(sources + "y = conv(x, w, padding=1)"), (Values{2, 5, 8, 3}));
  EXPECT_EQ(on_counting_inputs(sources + "y = conv_transpose(x, w, stride=3)"),
            (Values{1, 2, 0, 2, 4, 0, 3, 6}));
}

TEST(Reference, CeilModeAverageCountsPaddingButNotTheOverhang) {
  EXPECT_EQ(
      on_counting_inputs(
          "x = input f32[1, 4]\ny = avg_pool(x, window=3, stride=2, padding=1, ceil_mode=true)"),
      (Values{1, 3, 2}));
}

TEST(Reference, GroupNorm) {
  EXPECT_EQ(on_counting_inputs(
                "x = input f32[1, 4]\ng = param f32[4]\ny = group_norm(x, g, groups=2, eps=0)"),
            (Values{-1, 2, -3, 4}));
}

}  // namespace
}  // namespace tailfuse::testing
