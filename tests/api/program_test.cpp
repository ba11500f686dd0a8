#include <gtest/gtest.h>

#include <thread>

#include "ir/text_form.h"
#include "support/random_graph.h"

namespace tailfuse::testing {
namespace {

constexpr const char* kLinear =
    "x = input f32[1, 2]\nw = param f32[1, 2]\ny = linear(x, w)\nreturn y";

float dot(const Program& program, const std::vector<float>& w, const RunOptions& options = {}) {
  const std::vector<float> x = {1, 10};
  float y = 0;
  program.run({{x.data(), {1, 2}}, {w.data(), {1, 2}}}, {{&y, {1, 1}}}, options);
  return y;
}

TEST(Graph, BuildsInCode) {
  Graph graph;
  const Value x = graph.input("x", {1, 4});
  const Value pooled = graph.apply("max_pool", {x}, {.window = {2}});
  graph.output(graph.apply("mul", {pooled, graph.constant(0.5)}));
  EXPECT_EQ(graph.shape(pooled), (Shape{1, 2}));

  const std::vector<float> in = {1, 4, -6, -8};
  std::vector<float> out(2);
  compile(Graph::parse(graph.text())).run({{in.data(), {1, 4}}}, {{out.data(), {1, 2}}});
  EXPECT_EQ(out, (std::vector<float>{2, -3}));
}

TEST(Graph, RefusesBadCallsAndStaysUsable) {
  Graph graph;
  const Value x = graph.input("x", {4});
  EXPECT_EQ(error_of([&] { graph.apply("tanh", {Value{7}}); }),
            "value 7 does not belong to this graph");
  EXPECT_EQ(error_of([&] { graph.apply("tanh", {x}, {.axes = {0}}); }),
            "tanh: has no attribute axes");
  EXPECT_EQ(error_of([&] { graph.param("x", {1}); }), "x is defined twice");
  EXPECT_EQ(error_of([&] { graph.input("a b", {1}); }), "'a b' is not a valid name");
  EXPECT_EQ(error_of([&] { compile(graph); }), "the graph has no outputs");
  graph.output(x);
  EXPECT_EQ(graph.text(), "tfg 1\nx = input f32[4]\nreturn x\n");
  EXPECT_EQ(error_of([&] { compile(graph, {.precision = "half"}); }),
            "option precision must be 'fp32', 'tf32' or 'bf16', not 'half'");
}

TEST(Program, RefusesTensorsThatDoNotFit) {
  const Program program = compile(Graph::parse("x = input f32[2, 3]\ny = tanh(x)\nreturn y"));
  std::vector<float> memory(12);
  const Input x = {memory.data(), {2, 3}};
  const Output y = {memory.data() + 6, {2, 3}};
  const auto error = [&](const std::vector<Input>& in, const std::vector<Output>& out) {
    return error_of([&] { program.run(in, out); });
  };
  EXPECT_EQ(error({x}, {y}), "no error");
  EXPECT_EQ(error({x, x}, {y}), "the graph has 1 inputs but 2 were given");
  EXPECT_EQ(error({{x.data, {3, 2}}}, {y}),
            "input x has shape [3, 2] but the graph expects [2, 3]");
  EXPECT_EQ(error({{nullptr, {2, 3}}}, {y}), "input x has no data");
  EXPECT_EQ(error({{x.data, {2, 3}, {1}}}, {y}), "input x has strides [1] for shape [2, 3]");
  EXPECT_EQ(error({x}, {{memory.data() + 5, {2, 3}}}), "output y overlaps input x");
  EXPECT_EQ(error({x}, {{y.data, {2, 3}, {2, 1}}}),
            "output y overlaps itself: its strides are [2, 1]");
}

TEST(Program, EmptyBatchGivesEmptyOutputsBesideOthers) {
  const Graph graph = Graph::parse(
      "x = input f32[0, 3, 5]\nw = param f32[1, 3, 1]\nc = conv(x, w)\nn = batch_norm(c)\nm = "
      "neg(w)\nreturn n, m");
  const std::vector<float> w = {1, 2, 3};
  std::vector<float> m(3);
  compile(graph).run({{nullptr, {0, 3, 5}}, {w.data(), {1, 3, 1}}},
                     {{nullptr, {0, 1, 5}}, {m.data(), {1, 3, 1}}});
  EXPECT_EQ(m, (std::vector<float>{-1, -2, -3}));
}

TEST(Program, SeesChangedWeightsUnlessFrozen) {
  const Program thawed = compile(Graph::parse(kLinear));
  const Program frozen = compile(Graph::parse(kLinear), {.freeze = true});
  std::vector<float> w = {1, 2};
  EXPECT_EQ(dot(thawed, w), 21);
  EXPECT_EQ(dot(frozen, w), 21);
  w[1] = 3;
  EXPECT_EQ(dot(thawed, w), 31);
  EXPECT_EQ(dot(frozen, w), 21);
  WeightCache fresh;
  EXPECT_EQ(dot(frozen, w, {.weights = &fresh}), 31);
  EXPECT_EQ(dot(frozen, {4, 5}), 54);
}

TEST(Program, ResultsDoNotDependOnTheThreadCount) {
  std::vector<std::string> texts = {
      "x = input f32[12, 3, 40, 40]\nw = param f32[20, 3, 3, 3]\nc = conv(x, w)\ny = "
      "batch_norm(c)\nreturn y"};
  Random random(0);
  while (texts.size() < 40) texts.push_back(ir::print(random_graph(random)));
  texts.emplace_back(
      "x = input f32[300, 200]\nw = param f32[600, 200]\ny = linear(x, w)\nreturn y");
  for (int i = 0; i < 2 * length(texts); ++i) {
    const std::string& text = texts[i / 2];
    const bool fast = i % 2 == 1;
    const Graph graph = Graph::parse(text);
    const Program program = compile(graph, {.rewrites = {{"winograd", fast}, {"strassen", fast}}});
    Arrays inputs = random_inputs(ir::parse(text, ""), random);
    if (fast) inputs[0][inputs[0].size() / 2] = 1e4;  // The guards' verdicts count too.
    const std::vector<float> alone = run(program, graph, inputs, {.threads = 1})[0].values();
    for (const int threads : {2, 7}) {
      const std::vector<float> shared =
          run(program, graph, inputs, {.threads = threads})[0].values();
      ASSERT_TRUE(std::ranges::equal(alone, shared, [](float a, float b) {
        return error_ratio(a, b) == 0;
      })) << text;
    }
  }
}

TEST(Program, ManyThreadsMayRunOneAtOnce) {
  const std::string text =
      "x = input f32[2, 5, 12, 12]\nw = param f32[5, 20, 3, 3]\nc = conv_transpose(x, w, "
      "stride=2)\ny = instance_norm(c)\nreturn y";
  const Graph graph = Graph::parse(text);
  const Program program = compile(graph, {.freeze = true});
  std::vector<Arrays> all(4);  // Frozen weights must not take the place of others.
  std::vector<std::jthread> callers(4);
  for (int seed = 0; seed < 4; ++seed) {
    callers[seed] = std::jthread([&, seed] {
      Random random(seed);
      const Arrays& inputs = all[seed] = random_inputs(ir::parse(text, ""), random);
      const std::vector<float> expected = run(compile(graph), graph, inputs)[0].values();
      for (int i = 0; i < 5; ++i)
        EXPECT_EQ(run(program, graph, inputs, {.threads = 1 + i % 2})[0].values(), expected);
    });
  }
}

TEST(Program, AProfileRunsTheCallAndListsItsStages) {
  const Program program =
      compile(Graph::parse("x = input f32[2, 3]\nw = param f32[3, 3]\na = linear(x, w)\nb = "
                           "relu(a)\ny = linear(b, w)\nreturn y"));
  const std::vector<float> ones(9, 1);
  std::vector<float> y(6);
  const Profile profile =
      program.profile({{ones.data(), {2, 3}}, {ones.data(), {3, 3}}}, {{y.data(), {2, 3}}});
  EXPECT_EQ(y, std::vector<float>(6, 9));
  ASSERT_EQ(profile.stages.size(), 2);
  const StageProfile& first = profile.stages[0];
  EXPECT_EQ(first.ops, "linear, relu");
  EXPECT_EQ(first.flops, 36);
  EXPECT_EQ(first.bytes, (6 + 9 + 6) * sizeof(float));
  EXPECT_LE(first.start + first.seconds, profile.stages[1].start);
  EXPECT_LE(profile.stages[1].start + profile.stages[1].seconds, profile.seconds);
}

}  // namespace
}  // namespace tailfuse::testing
