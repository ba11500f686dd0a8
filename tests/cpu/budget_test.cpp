// The error budget: the gains that it finds, and what a call does when they are large.
#include <gtest/gtest.h>

#include <cmath>
#include <map>

#include "api/access.h"
#include "budget/gains.h"
#include "cpu/accuracy/meter.h"
#include "cpu/family.h"
#include "ir/text_form.h"
#include "support/harness.h"

namespace tailfuse::testing {
namespace {

constexpr const char* kBudgetedLayer =
    "x = input f32[1, 32, 18, 18]\nw = param f32[32, 32, 3, 3]\nc = conv(x, w)\n";

// Of an error in `c`, where every weight is 0.5.
double gain_through(const std::string& tail) {
  const ir::Graph graph = ir::parse(concat(kBudgetedLayer, tail, "\nreturn y"), "test");
  constexpr ir::Id kLayer = 2;
  budget::Readings readings{.open = std::vector<float>(graph.size(), budget::Readings::kHalf)};
  readings.weights.resize(graph.size());
  for (ir::Id id = 0; id < graph.size(); ++id) {
    if (graph[id].kind() != ir::Kind::contraction) continue;
    const Shape& shape = graph[graph[id].operands[1]].shape;
    const Shape strides = dense_strides(shape);
    std::vector<float> weights(element_count(shape), 0.5f);
    readings.weights[id] = std::make_shared<budget::WeightSquares>(
        cpu::weight_squares(graph, graph[id], {weights.data(), &strides}, 0.1));
  }
  const budget::Paths paths = budget::find_paths(graph, {kLayer}, graph.outputs());
  return std::sqrt(budget::Gains(graph, paths, readings).variance(kLayer));
}

TEST(Gains, MultiplyAlongAPath) {
  EXPECT_DOUBLE_EQ(gain_through("y = copy(c)"), 1);
  EXPECT_DOUBLE_EQ(gain_through("s = sigmoid(c)\ny = mul(s, -200)"), 50);
  EXPECT_DOUBLE_EQ(gain_through("y = add(c, c)"), 2);
  EXPECT_DOUBLE_EQ(gain_through("y = avg_pool(c, window=[2, 2])"), 0.5);
  EXPECT_DOUBLE_EQ(gain_through("y = sum(c, axes=[1])"), std::sqrt(32));
}

TEST(Gains, CountOnlyTheWeightsThatMeetTheInput) {
  EXPECT_DOUBLE_EQ(gain_through("v = param f32[8, 32, 3, 3]\ny = conv(c, v)"),
                   0.5 * std::sqrt(32 * 9));
  EXPECT_DOUBLE_EQ(gain_through("v = param f32[32, 8, 4, 4]\ny = conv_transpose(c, v, stride=2)"),
                   0.5 * std::sqrt(32 * 4));
}

// With the algorithms that the planner itself picks, where channels fill the lanes.
Outcome run_budgeted(const std::string& tail, const std::function<float(float)>& input,
                     const std::string& layer = kBudgetedLayer) {
  const ir::Graph graph = ir::parse(concat(layer, tail, "\nreturn y"), "test");
  Random random(0);
  Arrays inputs = random_inputs(graph, random);
  for (Index i = 0; i < inputs[0].size(); ++i) inputs[0][i] = input(inputs[0][i]);
  Outcome outcome;
  expect_outputs(graph, inputs, reference_outputs(graph, inputs),
                 {.rewrites = {{"planar", false}}, .frozen = true, .outcome = &outcome});
  return outcome;
}

float unchanged(float x) { return x; }
float as_pixel(float x) { return 64 * x + 128; }

TEST(Budget, LargeInputsKeepWinogradBeforeANorm) {
  const Outcome outcome = run_budgeted("y = group_norm(c, groups=2)", as_pixel);
  EXPECT_NE(outcome.plan.find("# winograd"), std::string::npos) << outcome.plan;
  EXPECT_EQ(outcome.attempts, 1);
  EXPECT_EQ(outcome.retreats(), 0);
}

TEST(Budget, AGainThatIsKnownAheadNeedsNoSecondAttempt) {
  EXPECT_EQ(run_budgeted("y = tanh(c)", unchanged).retreats(), 0);
  const Outcome outcome = run_budgeted("t = tanh(c)\ny = mul(t, 30)", unchanged);
  EXPECT_EQ(outcome.steps_down, 1);
  EXPECT_EQ(outcome.attempts, 1);
}

TEST(Budget, ANormOfAFlatImageNeedsASecondAttempt) {
  const Outcome outcome = run_budgeted("y = instance_norm(c)", [](float) { return 3.0f; });
  EXPECT_EQ(outcome.attempts, 2);
  EXPECT_EQ(outcome.steps_down, 1);
}

// Its gains grow as its input nears a constant.
struct NormedLayers {
  Graph graph = Graph::parse(concat(kBudgetedLayer, "n = instance_norm(c)\nr = relu(n)\n",
                                    "d = conv(r, w)\ny = instance_norm(d)\nreturn y"));
  cpu::Report report;  // Of the latest call.
  Program program = Access::compile(
      graph, {.rewrites = {{"winograd", true}}}, {},
      {.observer = [this](const cpu::Schedule&, const cpu::Report& each) { report = each; }});

  auto operator()(float spread) {
    Random random(0);
    Arrays inputs = random_inputs(Access::ir(graph), random);
    for (Index i = 0; i < inputs[0].size(); ++i) inputs[0][i] = inputs[0][i] * spread + 1;
    return run(program, graph, inputs, {})[0].values();
  }
};

TEST(Budget, OnlyTheFirstOfLikeCallsNeedsASecondAttempt) {
  NormedLayers layers;
  for (const auto& [spread, attempts] : std::vector<std::pair<float, int>>{
           {1e-3f, 2}, {2e-3f, 1}, {100, 2}, {1e-3f, 1}, {100, 2}, {90, 2}, {100, 1}}) {
    layers(spread);
    EXPECT_EQ(layers.report.attempts, attempts) << spread;
  }
}

TEST(Budget, EarlierCallsHaveNoSay) {
  std::map<cpu::Caution, float> leading_to;
  std::vector<float> spreads;
  for (int step = 0; step < 16; ++step) {
    NormedLayers fresh;
    fresh(spreads.emplace_back(0.2f * std::pow(0.7f, static_cast<float>(step))));
    leading_to[fresh.report.best_guess] = spreads.back();
  }
  ASSERT_EQ(length(leading_to), cpu::kMostCaution + 1);
  for (const float spread : spreads) {
    const auto expected = NormedLayers()(spread);
    for (const auto& [caution, earlier] : leading_to) {
      NormedLayers used;
      used(earlier);
      EXPECT_EQ(used(spread), expected) << spread << " after caution " << caution;
    }
  }
}

TEST(Budget, AFoldIsUndoneOnlyWhereItsErrorWouldShow) {
  const std::string layer =
      "x = input f32[1, 16, 34, 34]\nw = param f32[64, 16, 3, 3]\nc = conv(x, w)\n";
  const auto is_folded = [&](const std::string& tail) {
    return run_budgeted(
               tail, [](float x) { return x / 4 + 0.5f; }, layer)
               .plan.find("span_sum") != std::string::npos;
  };
  EXPECT_TRUE(is_folded("y = mean(c, axes=[2, 3])"));
  EXPECT_FALSE(is_folded("s = sum(c, axes=[2, 3])\ny = relu(s)"));
  EXPECT_TRUE(is_folded("s = sum(c, axes=[2, 3])\na = relu(s)\ny = add(a, 1000)"));
}

TEST(Budget, AHugeWeightHarmsNoOutputThatItDoesNotReach) {
  expect_matches_reference(
      "x = input f32[1, 16, 9, 9]\nw = param f32[16, 16, 2, 2]\ny = conv(x, w, padding=1)\nreturn "
      "y",
      [](Arrays& inputs) { inputs[1][0] = 1e5; }, {{"winograd", true}});
}

TEST(Budget, TheThreadCountHasNoSay) {
  const Graph graph = Graph::parse(concat(kBudgetedLayer, "n = instance_norm(c)\nr = relu(n)\n",
                                          "d = conv(r, w)\ny = instance_norm(d)\nreturn y"));
  const Program program = compile(graph);
  Random random(0);
  Arrays inputs = random_inputs(Access::ir(graph), random);
  for (int round = 0; round < 5; ++round) {
    for (Index i = 0; i < inputs[0].size(); ++i) inputs[0][i] = inputs[0][i] / 4 + 1;
    EXPECT_EQ(run(program, graph, inputs, {.threads = 1})[0].values(),
              run(program, graph, inputs, {.threads = 3})[0].values());
  }
}

}  // namespace
}  // namespace tailfuse::testing
