#include "cpu/schedule/batch_split.h"

#include <gtest/gtest.h>

#include "ir/text_form.h"
#include "support/random_graph.h"

namespace tailfuse::testing {
namespace {

bool can_split(const std::string& body) {
  const std::string text = "x = input f32[4, 4, 4]\nw = param f32[4, 4]\n" + body + "\nreturn y";
  return cpu::split_batch(ir::parse(text, "test"), 2, cpu::Use::wherever_possible).has_value();
}

TEST(BatchSplit, TakesOnlyGraphsThatKeepSamplesApart) {
  for (const char* body :
       {"y = linear(x, w)",
        "r = reshape(x, shape=[1, 16, 4])\nn = batch_norm(r)\ny = reshape(n, shape=[4, 16])",
        "y = add(x, w)", "y = softmax(x, axes=1)", "y = group_norm(x, groups=2)",
        "y = instance_norm(x)", "y = reshape(x, shape=[-1, 8])", "y = permute(x, axes=[0, 2, 1])",
        "y = concat(x, x, axes=1)", "y = slice(x, shape=[4, 2, 2])", "y = pad(x, before=[1, 1])"})
    EXPECT_TRUE(can_split(body)) << body;
  for (const char* body :
       {"y = batch_norm(x)", "y = reshape(x, shape=[1, 16, 4])",
        "r = reshape(x, shape=[1, 16, 4])\nn = softmax(r, axes=1)\ny = reshape(n, shape=[4, 16])",
        "y = sum(x)", "y = sum(x, axes=0)", "y = softmax(x, axes=-3)",
        "y = layer_norm(x, axes=[0, 2])", "y = reshape(x, shape=[2, -1])",
        "y = permute(x, axes=[1, 0, 2])", "y = concat(x, x, axes=0)", "y = conv(x, x)",
        "y = slice(x, start=[3, 0, 0], shape=[4, 4, 4], stride=[-1, 1, 1])", "y = tanh(w)",
        "s = sum(x, axes=2)\ny = add(x, s)", "s = sum(x, axes=2)\ny = add(s, w)",
        "s = sum(x, axes=[1, 2])\ny = linear(s, w)"})
    EXPECT_FALSE(can_split(body)) << body;
}

Index parts_of_a_chain(Index batch, Index side, int layers, int cores) {
  std::string text = concat("y0 = input f32[", batch, ", 64, ", side, ", ", side, "]\n");
  for (int i = 0; i < layers; ++i) {
    text += concat("w", i, " = param f32[64, 64, 3, 3]\n");
    text += concat("y", i + 1, " = conv(y", i, ", w", i, ", padding=1)\n");
  }
  const auto split = cpu::split_batch(ir::parse(concat(text, "return y", layers), "test"), cores,
                                      cpu::Use::if_it_pays);
  return split ? split->parts : 1;
}

TEST(BatchSplit, GivesEachCoreAsManyPartsThatRepayTheirWeights) {
  EXPECT_EQ(parts_of_a_chain(16, 56, 4, 2), 16);
  EXPECT_EQ(parts_of_a_chain(64, 7, 4, 2), 2);
  EXPECT_EQ(parts_of_a_chain(3, 56, 4, 2), 1);
  EXPECT_EQ(parts_of_a_chain(16, 56, 4, 32), 1);
  EXPECT_EQ(parts_of_a_chain(4, 2, 4, 2), 1);
  EXPECT_EQ(parts_of_a_chain(16, 56, 1, 2), 1);
}

TEST(BatchSplit, RandomGraphsMatchReferenceOnAnyThreads) {
  Index split = 0;
  const Index count = from_environment("TAILFUSE_GRAPHS", 400);
  for (Index seed = 0; seed < 3 * count; ++seed) {
    Random random(seed / 3);
    const std::array draws = {random_graph, random_typed_graph, random_attention};
    const ir::Graph drawn = draws[seed % 3](random);
    const auto parts = cpu::split_batch(drawn, 1, cpu::Use::wherever_possible);
    if (!parts) continue;
    ++split;
    SCOPED_TRACE(ir::print(drawn));
    const Graph graph = Graph::parse(ir::print(drawn));
    const Arrays inputs =
        random_inputs(drawn, random, random.pick<Layout>({Layout::row_major, Layout::scattered}));
    const auto expected = reference_outputs(drawn, inputs);
    if (is_ill_conditioned(drawn, inputs, expected, random)) continue;
    const Program program =
        compile(graph, {.rewrites = {{"split_batch", true}}, .freeze = random.one_in(2)});
    const Arrays got = run(program, graph, inputs, {.threads = 3});
    ASSERT_NO_FATAL_FAILURE(expect_close(got, expected));
    expect_same_bits(got, run(program, graph, inputs, {.threads = 1}));
  }
  EXPECT_GT(split, count / 5);
}

}  // namespace
}  // namespace tailfuse::testing
