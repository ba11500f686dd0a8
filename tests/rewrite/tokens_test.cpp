// Pictures that become rows of tokens, and pictures again.
#include <gtest/gtest.h>

#include "ir/text_form.h"
#include "rewrite/rewrite.h"
#include "support/harness.h"

namespace tailfuse::testing {
namespace {

ir::Graph for_cpu(const std::string& text) {
  return rewrite::run(ir::parse(text, "test"), {}, true, {.interprets = true}).graph;
}

Index linear_layers(const ir::Graph& graph) {
  Index count = 0;
  for (ir::Id id = 0; id < graph.size(); ++id) count += graph[id].op == ir::Op::linear ? 1 : 0;
  return count;
}

constexpr const char* kTokens = R"(
  x = input f32[2, 3, 5, 6]
  other = input f32[2, 30, 32]
  stem = param f32[32, 3, 1, 1]
  each = param f32[32, 1, 3, 3]
  w = param f32[32, 32]
  b = param f32[32]
  picture = conv(x, stem)
  flat = reshape(picture, shape=[2, 32, 30])
  v0 = permute(flat, axes=[0, 2, 1])
)";

// Makes v`i` from `from`, through a depthwise convolution.
std::string as_picture(Index i, const std::string& from) {
  return concat("a", i, " = permute(", from, ", axes=[0, 2, 1])\nb", i, " = reshape(a", i,
                ", shape=[2, 32, 5, 6])\nc", i, " = conv(b", i, ", each, padding=1, groups=32)\nd",
                i, " = reshape(c", i, ", shape=[2, 32, 30])\nv", i, " = permute(d", i,
                ", axes=[0, 2, 1])\n");
}

TEST(Tokens, EachLayerKeepsItsTail) {
  const std::string text = concat(kTokens, "wide = linear(v0, w)\n", as_picture(1, "wide"), R"(
    bent = gelu(v1)
    narrow = linear(bent, w)
    first = add(v0, narrow)
    mixed = linear(other, w)
    scaled = mul(mixed, b)
    second = add(first, scaled)
    last = linear(second, w)
    return last)");
  expect_matches_reference(text);
  const cpu::Schedule plan = plan_for(for_cpu(text));
  for (const cpu::Stage& stage : plan.stages)
    EXPECT_TRUE(stage.contraction || stage.rank() < 3) << stage.domain;
}

TEST(Tokens, KeepTheirFeaturesInnermostWhenTheyAreEnlargedAndJoined) {
  const cpu::Schedule plan = plan_for(for_cpu(concat(kTokens, R"(
    z = param f32[8, 64, 1, 1]
    v1 = linear(v0, w)
    turned = permute(v1, axes=[0, 2, 1])
    small = reshape(turned, shape=[2, 32, 5, 6])
    large = upsample_linear(small, shape=[10, 12])
    bent = tanh(large)
    both = concat(large, bent, axes=1)
    y = conv(both, z)
    return y)")));
  const ir::Id joined = plan.graph[plan.last_contraction].operands[0];
  EXPECT_EQ(plan.placements[joined].strides[1], 1);
}

TEST(Tokens, RandomBlocksMatchTheReferenceAndRepeatNoLayer) {
  for (int seed = 0; seed < 24; ++seed) {
    Random random(seed);
    std::string text = kTokens;
    std::vector<std::string> values = {"other", "v0"};
    for (Index i = 1; i < 9; ++i) {
      const std::string from = random.one_in(4) ? random.pick(values) : values.back();
      const std::string start = concat("v", i, " = ");
      const std::string product = concat(start, "linear(", from, ", w)\n");
      const std::string sum = concat(start, "add(", from, ", ", random.pick(values), ")\n");
      text += random.pick<std::string>(
          {product, product, sum, sum, as_picture(i, from), concat(start, "mul(b, ", from, ")\n"),
           concat(start, "tanh(", from, ")\n"), concat(start, "softmax(", from, ", axes=[1])\n")});
      values.push_back(concat("v", i));
    }
    text += concat("return v8, v", random.between(0, 7));
    expect_matches_reference(text);
    EXPECT_LE(linear_layers(for_cpu(text)), linear_layers(ir::parse(text, "test"))) << text;
  }
}

}  // namespace
}  // namespace tailfuse::testing
