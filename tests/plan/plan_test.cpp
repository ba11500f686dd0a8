#include <gtest/gtest.h>

#include <set>

#include "support/harness.h"

namespace tailfuse::testing {
namespace {

constexpr const char* kConv =
    "x = input f32[64, 8, 200, 200]\nw = param f32[64, 8, 3, 3]\nc = conv(x, w)\n";

Index workspace_floats(const plan::Plan& plan) {
  Index floats = 0;
  for (const plan::Workspace& workspace : plan.workspaces) floats += workspace.floats;
  return floats;
}

TEST(Sliding, TapsAreExactlyThoseThatLandInside) {
  Random random(0);
  for (int trial = 0; trial < 2000; ++trial) {
    const bool transposed = random.one_in(2);
    const plan::Sliding axis{
        .mode = transposed ? plan::Sliding::Mode::transposed : plan::Sliding::Mode::forward,
        .input = random.between(1, 9),
        .kernel = random.between(1, 7),
        .stride = random.between(1, 6),
        .padding = random.between(0, 6),
        .dilation = random.between(1, 6)};
    const Index out = random.between(0, 30);
    std::set<std::pair<Index, Index>> expected;
    for (Index k = 0; k < axis.kernel; ++k) {
      for (Index i = 0; i < axis.input; ++i) {
        const Index reached =
            (transposed ? i : out) * axis.stride - axis.padding + k * axis.dilation;
        if (reached == (transposed ? out : i)) expected.emplace(k, i);
      }
    }
    std::set<std::pair<Index, Index>> found;
    const plan::Taps taps = axis.taps(out);
    for (Index j = 0; j < taps.count; ++j)
      found.emplace(taps.first + j * axis.tap_step(), taps.input + j * axis.input_step());
    ASSERT_EQ(found, expected) << "trial " << trial;
  }
}

TEST(Plan, TailThatClosesInATileIsOneStage) {
  const plan::Plan plan = plan_for(concat(
      kConv,
      "n = layer_norm(c)\np = avg_pool(n, window=[2, 2])\ny = softmax(p, axes=1)\nreturn y"));
  EXPECT_EQ(plan.stages.size(), 1);
  EXPECT_EQ(workspace_floats(plan), 0);
}

TEST(Plan, WideNormIsStagedAndFinishedInTheOutput) {
  const plan::Plan plan = plan_for(concat(kConv, "n = batch_norm(c)\ny = relu(n)\nreturn y"));
  EXPECT_TRUE(std::ranges::any_of(plan.stages[0].steps, &plan::Step::open));
  EXPECT_LE(workspace_floats(plan), 3 * 64);
}

TEST(Plan, WideReductionStoresNoIntermediate) {
  EXPECT_LE(workspace_floats(plan_for(concat(kConv, "y = logsumexp(c, axes=[0, 2, 3])\nreturn y"))),
            2 * 64);
}

TEST(Plan, TilesShrinkSoThatManyThreadsShareBoundedScratch) {
  const plan::Stage stage =
      plan_for("x = input f32[8192, 8192]\nw = param f32[8192, 8192]\ny = linear(x, w)\nreturn y",
               {.cores = 64, .threads = 64})
          .stages[0];
  EXPECT_LE(64 * element_count(stage.tile) * sizeof(float), 64e6);
}

std::string algorithm_for(const std::string& layer,
                          const std::map<std::string, bool>& forced = {}) {
  const plan::Machine machine{.cores = 2, .threads = 2};
  return describe_algorithm(
      plan_for(concat(layer, "\nreturn y"), machine, plan::policy_for(forced, false)).stages[0]);
}

TEST(Plan, ChoosesFastAlgorithmsOnlyWhereTheyPay) {
  const auto conv = [](Index side, Index in, Index out) {
    return concat("x = input f32", Shape{1, in, side, side}, "\nw = param f32",
                  Shape{out, in, 3, 3}, "\ny = conv(x, w, padding=1)");
  };
  const auto linear = [](Index rows) {
    return concat("x = input f32[", rows, ", 8192]\nw = param f32[8192, 8192]\ny = linear(x, w)");
  };
  EXPECT_TRUE(algorithm_for(conv(128, 64, 64)).starts_with("winograd F("));
  EXPECT_TRUE(algorithm_for(conv(128, 64, 64), {{"winograd", false}}).starts_with("direct"));
  EXPECT_TRUE(algorithm_for(conv(3, 512, 512)).starts_with("direct"));
  EXPECT_TRUE(algorithm_for(conv(3, 512, 512), {{"winograd", true}}).starts_with("winograd"));
  EXPECT_TRUE(algorithm_for(linear(1024)).starts_with("strassen"));
  EXPECT_TRUE(algorithm_for(linear(1024), {{"strassen", false}, {"stream_weights", false}})
                  .starts_with("direct"));
  EXPECT_TRUE(algorithm_for(linear(4)).starts_with("streamed"));
  EXPECT_TRUE(algorithm_for(linear(4), {{"strassen", true}}).starts_with("strassen"));
}

TEST(Plan, BatchOneDividesAmong64Threads) {
  for (const char* text :
       {"x = input f32[1, 64, 56, 56]\nw = param f32[64, 64, 3, 3]\ny = conv(x, w)\nreturn y",
        "x = input f32[1, 4096]\nw = param f32[4096, 4096]\ny = linear(x, w)\nreturn y"}) {
    const plan::Stage stage =
        plan_for(text, {.cores = 64, .threads = 64}, plan::policy_for({}, false)).stages[0];
    EXPECT_GE(stage.task_count(), 48) << text;
  }
}

}  // namespace
}  // namespace tailfuse::testing
