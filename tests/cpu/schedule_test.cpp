#include <gtest/gtest.h>
#include <sched.h>

#include <set>
#include <thread>

#include "support/harness.h"

namespace tailfuse::testing {
namespace {

constexpr const char* kConv =
    "x = input f32[64, 8, 200, 200]\nw = param f32[64, 8, 3, 3]\nc = conv(x, w)\n";

Index workspace_floats(const cpu::Schedule& plan) {
  Index floats = 0;
  for (const plan::Workspace& workspace : plan.workspaces) floats += workspace.floats;
  return floats;
}

TEST(Sliding, TapsAreExactlyThoseThatLandInside) {
  Random random(0);
  for (int trial = 0; trial < 2000; ++trial) {
    const bool transposed = random.one_in(2);
    const ir::Sliding axis{
        .mode = transposed ? ir::Sliding::Mode::transposed : ir::Sliding::Mode::forward,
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
    const ir::Taps taps = axis.taps(out);
    for (Index j = 0; j < taps.count; ++j)
      found.emplace(taps.first + j * axis.tap_step(), taps.input + j * axis.input_step());
    ASSERT_EQ(found, expected) << "trial " << trial;
  }
}

TEST(Schedule, TailThatClosesInATileIsOneStage) {
  const cpu::Schedule plan = plan_for(concat(
      kConv,
      "n = layer_norm(c)\np = avg_pool(n, window=[2, 2])\ny = softmax(p, axes=1)\nreturn y"));
  EXPECT_EQ(plan.stages.size(), 1);
  EXPECT_EQ(workspace_floats(plan), 0);
}

TEST(Schedule, WideNormIsStagedAndFinishedInTheOutput) {
  const cpu::Schedule plan = plan_for(concat(kConv, "n = batch_norm(c)\ny = relu(n)\nreturn y"));
  EXPECT_TRUE(std::ranges::any_of(plan.stages[0].steps, &cpu::Step::open));
  EXPECT_LE(workspace_floats(plan), 3 * 64);
}

TEST(Schedule, WideReductionStoresNoIntermediate) {
  EXPECT_LE(workspace_floats(plan_for(concat(kConv, "y = logsumexp(c, axes=[0, 2, 3])\nreturn y"))),
            2 * 64);
}

TEST(Schedule, TilesShrinkSoThatManyThreadsShareBoundedScratch) {
  const cpu::Stage stage =
      plan_for("x = input f32[8192, 8192]\nw = param f32[8192, 8192]\ny = linear(x, w)\nreturn y",
               {.cores = 64, .threads = 64})
          .stages[0];
  EXPECT_LE(64 * element_count(stage.tile) * sizeof(float), 64e6);
}

std::string algorithm_for(const std::string& layer, const std::map<std::string, bool>& forced = {},
                          const cpu::Machine& machine = {.cores = 2, .threads = 2}) {
  const cpu::Stage stage =
      plan_for(concat(layer, "\nreturn y"), machine, {forced, cpu::Use::if_it_pays}).stages[0];
  return stage.method().describe(stage);
}

TEST(Schedule, ChoosesFastAlgorithmsOnlyWhereTheyPay) {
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
  EXPECT_TRUE(algorithm_for(linear(8)).starts_with("streamed"));
  EXPECT_TRUE(algorithm_for(linear(4), {{"strassen", true}}).starts_with("strassen"));
}

TEST(Schedule, WinogradsTilesPackTheirOwnWeightsUnlessTheyAreFrozenOrOftenUsed) {
  const auto packs_ahead = [](Index side, bool frozen) {
    const cpu::Schedule plan =
        plan_for(concat("x = input f32", Shape{1, 256, side, side},
                        "\nw = param f32[256, 256, 3, 3]\ny = conv(x, w, padding=1)\nreturn y"),
                 {}, {.forced = {{"winograd", true}}, .frozen = frozen});
    return plan.stages.back().layer().loops.packs_ahead;
  };
  EXPECT_FALSE(packs_ahead(14, false));
  EXPECT_TRUE(packs_ahead(14, true));
  EXPECT_TRUE(packs_ahead(224, false));
}

TEST(Schedule, PairsProductsOnlyWhereAdditionsHaveUnitsOfTheirOwn) {
  for (const char* text :
       {"x = input f32[128, 768]\nw = param f32[768, 768]\ny = linear(x, w)\nreturn y",
        "x = input f32[1024, 8192]\nw = param f32[8192, 8192]\ny = linear(x, w)\nreturn y",
        "x = input f32[8, 64, 64, 64]\nw = param f32[64, 64, 4, 4]\ny = conv_transpose(x, w, "
        "stride=2)\nreturn y"}) {
    for (const bool adds_apart : {false, true}) {
      const cpu::Machine machine{.l2_bytes = 1 << 20,
                                 .vector_width = 16,
                                 .panel_slabs = 4,
                                 .accumulators = 24,
                                 .adds_apart = adds_apart};
      const cpu::Stage stage =
          plan_for(text, machine, {.otherwise = cpu::Use::if_it_pays, .frozen = true}).stages[0];
      EXPECT_EQ(stage.method().describe(stage).find("paired") != std::string::npos, adds_apart)
          << text;
    }
  }
}

// On Zen 5, each of these is a fifth faster than the method that the model puts next.
TEST(Schedule, ShortSumsAndDistantWeightsOutweighFewerMultiplications) {
  const cpu::Machine zen5{.l1_bytes = 48 << 10,
                          .l2_bytes = 1 << 20,
                          .vector_width = 16,
                          .panel_slabs = 4,
                          .accumulators = 24,
                          .adds_apart = true,
                          .has_wide_units = true,
                          .cores = 2,
                          .threads = 2};
  const char* linear = "x = input f32[64, 8192]\nw = param f32[8192, 8192]\ny = linear(x, w)";
  const char* conv =
      "x = input f32[64, 3, 16, 64, 64]\nw = param f32[16, 3, 3, 3, 3]\ny = conv(x, w)";
  EXPECT_TRUE(algorithm_for(linear, {}, zen5).starts_with("streamed"));
  EXPECT_TRUE(algorithm_for(conv, {}, zen5).starts_with("direct"));
}

TEST(Schedule, GroupNormOfPlanesHasPositionsInItsLanesWhicheverSourceComesFirst) {
  const cpu::Stage stage = plan_for(
                               "g = param f32[32]\nb = param f32[32]\nx = input f32[2, 32, 7, "
                               "7]\ny = group_norm(x, g, b, groups=4)\nreturn y",
                               {}, {.otherwise = cpu::Use::if_it_pays})
                               .stages[0];
  EXPECT_EQ(stage.domain[stage.lane_axis], 49);
}

TEST(Schedule, CostsComeFromTheMachinesCoefficients) {
  const std::string text = concat(kConv, "return c");
  cpu::Coefficients costs;
  costs.patches.call = 1e15;
  const cpu::Policy policy{.otherwise = cpu::Use::if_it_pays};
  EXPECT_TRUE(plan_for(text, {}, policy).stages[0].is_fast());
  EXPECT_FALSE(plan_for(text, {.costs = &costs}, policy).stages[0].is_fast());
}

TEST(Schedule, CountsTheCoresThatTheProcessMayUse) {
#ifdef TAILFUSE_PLAIN_THREADS
  GTEST_SKIP() << "only OpenMP reads the affinity mask";
#endif
  int cores = 0;
  std::thread([&] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
    cores = cpu::machine_for(cpu::best_kernels(), 4).cores;
  }).join();
  EXPECT_EQ(cores, 1);
}

TEST(Schedule, BatchOneDividesAmong64Threads) {
  for (const char* text :
       {"x = input f32[1, 64, 56, 56]\nw = param f32[64, 64, 3, 3]\ny = conv(x, w)\nreturn y",
        "x = input f32[1, 4096]\nw = param f32[4096, 4096]\ny = linear(x, w)\nreturn y"}) {
    const cpu::Stage stage =
        plan_for(text, {.cores = 64, .threads = 64}, {.otherwise = cpu::Use::if_it_pays}).stages[0];
    EXPECT_GE(stage.task_count(), 48) << text;
  }
}

}  // namespace
}  // namespace tailfuse::testing
