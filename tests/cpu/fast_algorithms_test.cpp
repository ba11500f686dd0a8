// Winograd, Strassen and streamed weights, forced on: their results, and when their guards trip.
#include <gtest/gtest.h>

#include <cmath>

#include "base/cpu_info.h"
#include "cpu/contraction/streamed/in_pairs.h"
#include "ir/text_form.h"
#include "support/harness.h"

namespace tailfuse::testing {
namespace {

using Edit = std::function<void(Arrays&)>;

std::map<std::string, bool> forced(bool pairs) {
  return {{"winograd", true},
          {"strassen", true},
          {"paired_products", pairs},
          {"split_stride", false},
          {"merge_phases", false}};
}

std::string layer(const char* op, const Shape& x, const Shape& w,
                  const std::string& attributes = "", const std::string& tail = "copy(c)") {
  return concat("x = input f32", x, "\nw = param f32", w, "\nc = ", op, "(x, w", attributes,
                ")\ny = ", tail, "\nreturn y");
}

// On each set of kernels, with the planner's choice and a random one, of plain products or paired
// ones. Returns the worst of them.
Outcome run_forced(const std::string& text, const Edit& edit = {}, Index seed = 0,
                   bool pairs = false) {
  const ir::Graph graph = ir::parse(text, "test");
  Random random(seed);
  Arrays inputs =
      random_inputs(graph, random, seed % 2 == 0 ? Layout::row_major : Layout::channels_last);
  if (edit) edit(inputs);
  const auto expected = reference_outputs(graph, inputs);
  Outcome worst;
  for (const cpu::Kernels* kernels : all_kernels()) {
    for (Random* upset : {static_cast<Random*>(nullptr), &random}) {
      Outcome outcome;
      expect_outputs(graph, inputs, expected,
                     {.kernels = kernels,
                      .rewrites = forced(pairs),
                      .frozen = random.one_in(2),
                      .upset = upset,
                      .outcome = &outcome});
      EXPECT_EQ(outcome.plan.find("# direct"), std::string::npos) << outcome.plan;
      EXPECT_EQ(outcome.plan.find(", paired") != std::string::npos, pairs) << outcome.plan;
      worst.screened_out = std::max(worst.screened_out, outcome.screened_out);
      worst.steps_down = std::max(worst.steps_down, outcome.steps_down);
      worst.error = std::max(worst.error, outcome.error);
    }
  }
  return worst;
}

void apply(Array& array, const std::function<float(float)>& f) {
  for (Index i = 0; i < array.size(); ++i) array[i] = f(array[i]);
}

TEST(Winograd, DilatedAndLongKernelsMatchAndTheirGuardFindsAnOutlier) {
  Index seed = 0;
  for (const Index taps : {3, 7, 11}) {
    for (const Index dilation : {1, 3, 5}) {
      const std::string text =
          layer("conv", {2, 20, 97}, {19, 20, taps},
                concat(", dilation=", dilation, ", padding=", taps / 2 * dilation));
      EXPECT_EQ(run_forced(text, {}, ++seed).retreats(), 0) << text;
      for (const float outlier : {1e6f, INFINITY})
        EXPECT_GT(
            run_forced(
                text,
                [&](Arrays& inputs) { inputs[0][Index{97} * 21 + Index{8} * seed] = outlier; },
                seed)
                .retreats(),
            0);
    }
  }
  const std::string plane =
      layer("conv", {1, 17, 19, 23}, {18, 17, 3, 3}, ", dilation=[2, 3], padding=[2, 1]");
  EXPECT_EQ(run_forced(plane).retreats(), 0);
  EXPECT_GT(run_forced(plane, [](Arrays& inputs) { inputs[0][200] = NAN; }).retreats(), 0);
}

std::string draw_convolution(Random& random, bool for_pairs) {
  const Index spatial = random.between(1, 3);
  const bool transposed = random.one_in(2);
  const Index groups = !for_pairs && random.one_in(5) ? 2 : 1;
  const Index depth = for_pairs ? 16 * random.between(2, spatial == 1 ? 20 : 5 - spatial)
                                : random.between(1, spatial == 1   ? 300
                                                    : spatial == 2 ? 36
                                                                   : 18);
  const Index each = groups > 1 ? 16 : random.between(1, spatial == 3 ? 20 : 70);
  Shape x = {random.between(1, 2), groups * depth};
  Shape w = transposed ? Shape{groups * depth, each} : Shape{groups * each, depth};
  Shape stride;
  Shape padding;
  Shape extra;
  const Index free_axis = spatial > 1 && random.one_in(3) ? random.between(0, spatial - 1) : -1;
  for (Index axis = 0; axis < spatial; ++axis) {
    stride.push_back(transposed || axis == free_axis ? random.between(1, spatial == 3 ? 2 : 3) : 1);
    w.push_back(axis == free_axis ? random.between(1, 2)
                                  : stride.back() + random.between(1, spatial == 3 ? 2 : 4));
    x.push_back((transposed ? 2 : w.back()) +
                random.between(0, spatial == 3 ? 2 : 24 / spatial / stride.back()));
    padding.push_back(random.between(0, w.back() / 2));
    extra.push_back(random.between(0, stride.back() - 1));
  }
  return layer(transposed ? "conv_transpose" : "conv", x, w,
               concat(", stride=", stride, ", padding=", padding, ", groups=", groups,
                      transposed ? concat(", output_padding=", extra) : ""));
}

std::string random_convolution(Random& random) { return draw_convolution(random, false); }

std::string random_linear(Random& random) {
  const Index depth = random.between(2, random.one_in(4) ? 1200 : 200);
  Shape x = {random.between(1, random.one_in(4) ? 9 : depth > 200 ? 40 : 140), depth};
  if (random.one_in(3)) x = {random.between(1, 4), random.between(1, 19), depth};
  const Index features = random.between(1, 100);
  return concat("x = input f32", x, "\nw = param f32", Shape{features, depth}, "\nb = param f32[",
                features, "]\ny = linear(x, w, b)\nreturn y");
}

class FastAlgorithm : public ::testing::TestWithParam<std::string (*)(Random&)> {};

TEST_P(FastAlgorithm, RandomLayersUseAtMostHalfTheTolerance) {
  for (Index seed = 0; seed < from_environment("TAILFUSE_GRAPHS", 400) / 10 && !HasFailure();
       ++seed) {
    Random random(seed);
    const std::string text = GetParam()(random);
    EXPECT_LE(run_forced(text, {}, GetParam() == random_linear ? 2 * seed : seed).error, 0.5)
        << text;
  }
}

// The tolerance is relative where an outlier reaches, and tight everywhere else.
TEST_P(FastAlgorithm, NanAndInfAndOutliersHarmNoOtherOutput) {
  for (Index seed = 0; seed < from_environment("TAILFUSE_GRAPHS", 400) / 10 && !HasFailure();
       ++seed) {
    Random random(seed + (Index{1} << 40));
    const std::string text = GetParam()(random);
    SCOPED_TRACE(concat("seed ", seed));
    const auto spoil = [&](Arrays& inputs) {
      Array& spoilt = inputs[random.one_in(4) ? 1 : 0];
      spoilt[random.between(0, spoilt.size() - 1)] =
          random.pick<float>({NAN, INFINITY, -INFINITY, 1e6, -1e30, 3e3});
    };
    run_forced(text, spoil, 2 * seed);
  }
}

INSTANTIATE_TEST_SUITE_P(Layers, FastAlgorithm,
                         ::testing::Values(random_convolution, random_linear),
                         [](const auto& each) {
                           return each.index == 0 ? "Winograd" : "Strassen";
                         });

TEST(InnerPairs, RandomLayersMatchReferenceWithNanAndInfAndOutliersToo) {
  for (Index seed = 0; seed < from_environment("TAILFUSE_GRAPHS", 400) / 10 && !HasFailure();
       ++seed) {
    Random random(seed);
    const Index depth = random.between(2, 700);
    const std::string text = seed % 3 > 0 ? draw_convolution(random, true)
                                          : layer("linear", {random.between(9, 90), depth},
                                                  {random.between(1, 100), depth});
    SCOPED_TRACE(concat("seed ", seed));
    const auto spoil = [&](Arrays& inputs) {
      Array& spoilt = inputs[random.one_in(4) ? 1 : 0];
      spoilt[random.between(0, spoilt.size() - 1)] =
          random.pick<float>({NAN, INFINITY, 1e6, -1e30});
    };
    const Outcome outcome = run_forced(text, seed % 2 == 1 ? Edit(spoil) : Edit(), 2 * seed, true);
    EXPECT_LE(outcome.error, seed % 2 == 1 ? 1 : 0.5);
  }
}

// Both operands of a pair are added, so they must be brought to like sizes.
TEST(InnerPairs, OperandsMayDifferInSizeAndBeZeros) {
  for (const std::string& text : {layer("conv", {1, 48, 12, 13}, {40, 48, 3, 3}, ", padding=1"),
                                  layer("linear", {40, 300}, {130, 300})}) {
    for (const float factor : {1e-5f, 1e5f}) {
      const Outcome outcome = run_forced(
          text,
          [&](Arrays& in) {
            apply(in[0], [&](float x) { return std::max(x, 0.0f) * factor; });
            apply(in[1], [&](float w) { return w / factor; });
          },
          0, true);
      EXPECT_EQ(outcome.retreats(), 0) << text;
      EXPECT_LE(outcome.error, 0.5) << text;
    }
    for (const int operand : {0, 1})
      EXPECT_EQ(
          run_forced(
              text, [&](Arrays& in) { apply(in[operand], [](float) { return 0.0f; }); }, 0, true)
              .error,
          0);
  }
}

class Guard : public ::testing::TestWithParam<std::string> {};

TEST_P(Guard, LetsActivationsAfterAReluPass) {
  const Outcome outcome = run_forced(
      GetParam(), [](Arrays& in) { apply(in[0], [](float x) { return std::max(2 * x, 0.0f); }); });
  EXPECT_EQ(outcome.retreats(), 0);
  EXPECT_LE(outcome.error, 0.5);
}

TEST_P(Guard, LetsZerosPass) {
  EXPECT_EQ(run_forced(GetParam(), [](Arrays& in) { apply(in[0], [](float) { return 0.0f; }); })
                .retreats(),
            0);
}

TEST_P(Guard, TripsOnOneNan) {
  EXPECT_GT(run_forced(GetParam(), [](Arrays& in) { in[0][in[0].size() / 2] = NAN; }).retreats(),
            0);
}

// Rounding errors grow with the inputs, while the tolerance of outputs near zero does not.
TEST_P(Guard, TripsBeforeLargeInputsUseTheTolerance) {
  for (const float mean : {0.0f, 1.0f}) {
    Outcome outcome;
    for (int doublings = 1; doublings < 10 && outcome.retreats() == 0; ++doublings) {
      outcome = run_forced(GetParam(), [&](Arrays& in) {
        apply(in[0], [&](float x) { return std::ldexp(x + mean, doublings); });
      });
    }
    EXPECT_GT(outcome.retreats(), 0);
  }
}

INSTANTIATE_TEST_SUITE_P(Layers, Guard,
                         ::testing::Values(layer("conv", {1, 32, 12, 13}, {16, 32, 3, 3},
                                                 ", padding=1"),
                                           layer("conv_transpose", {1, 32, 6, 7}, {32, 16, 4, 4},
                                                 ", stride=2, padding=1, output_padding=1"),
                                           layer("conv_transpose", {1, 32, 3, 4, 4},
                                                 {32, 16, 3, 3, 3}, ", stride=2, padding=1"),
                                           layer("linear", {40, 300}, {130, 300})),
                         [](const auto& each) { return concat("Layer", each.index); });

// A norm scales each position up to size 1, so an error that a neighbour leaves there counts.
TEST(Winograd, FaintPositionsKeepTheirRelativeAccuracy) {
  const std::string text =
      layer("conv", {1, 16, 9, 16}, {24, 16, 3, 3}, "", "layer_norm(c, axes=[1], eps=1e-20)");
  const auto fade = [](Arrays& in) {
    for (Index i = 0; i < in[0].size(); ++i) in[0][i] *= i % 16 < 5 ? 1 : 1e-5f;
  };
  EXPECT_GT(run_forced(text, fade).retreats(), 0);
}

TEST(Winograd, OneOutlierDivertsOnlyThePatchesThatHoldIt) {
  const Outcome outcome = run_forced(layer("conv", {2, 4, 40, 40}, {16, 4, 3, 3}),
                                     [](Arrays& in) { in[0][20 * 40 + 20] = 1e6; });
  EXPECT_GT(outcome.retreats(), 0);
  EXPECT_LE(outcome.screened_out,
            6 * 6);  // Two patches by three rows, cut by tiles, of at least 84.
}

TEST(Winograd, PoolsWholeWindowsInItsLastTransformUnlessAPatchFails) {
  const std::vector<std::tuple<Shape, Shape, const char*>> cases = {
      {{3, 8, 34, 66}, {40, 8, 3, 3}, "4"},       {{2, 20, 27, 39}, {33, 20, 3, 3}, "2"},
      {{2, 5, 20, 41}, {16, 5, 3, 3}, "[1, 3]"},  {{2, 17, 203}, {24, 17, 3}, "2"},
      {{1, 6, 8, 11, 19}, {32, 6, 3, 3, 3}, "2"}, {{2, 3, 26, 30}, {20, 3, 3, 3}, "[4, 2]"}};
  int pooled = 0;
  Index seed = 0;
  for (const auto& [x, w, window] : cases) {
    const std::string text = layer("conv", x, w, "", concat("max_pool(c, window=", window, ")"));
    pooled += cpu::describe(plan_for(text, {}, {.forced = forced(false)})).find(", pooled") !=
              std::string::npos;
    for (int round = 0; round < 3; ++round) EXPECT_EQ(run_forced(text, {}, ++seed).retreats(), 0);
    for (const float outlier : {1e6f, NAN})
      EXPECT_GT(run_forced(text, [&](Arrays& in) { in[0][50] = outlier; }, seed).retreats(), 0);
  }
  EXPECT_GE(pooled, 4);
  for (const char* other : {"max_pool(c, window=2, stride=1)", "max_pool(c, window=2, padding=1)",
                            "max_pool(c, window=4, ceil_mode=true)"}) {
    const std::string text = layer("conv", {2, 8, 35, 67}, {32, 8, 3, 3}, "", other);
    EXPECT_EQ(cpu::describe(plan_for(text, {}, {.forced = forced(false)})).find(", pooled"),
              std::string::npos);
  }
}

TEST(Winograd, SamplesThatShareCellsKeepTheirOwnVerdicts) {
  for (const Index depth : {1, 3, 4, 8}) {
    const std::string text = layer("conv", {7, depth, 14, 30}, {32, depth, 3, 3}, ", padding=1");
    const Index each = depth * 14 * 30;
    const auto scale_second = [&](float factor) {
      return [=](Arrays& in) {
        for (Index i = 0; i < in[0].size(); ++i)
          in[0][i] = (std::abs(in[0][i]) / 2 + 0.5f) * (i / each == 1 ? factor : 1);
      };
    };
    for (Index seed = 0; seed < 4; ++seed) {
      EXPECT_EQ(run_forced(text, scale_second(1e-3f), seed).retreats(), 0) << depth;
      EXPECT_GT(run_forced(text, scale_second(1e-20f), seed).retreats(), 0) << depth;
      EXPECT_GT(run_forced(text, [&](Arrays& in) { in[0][each + 99] = NAN; }, seed).retreats(), 0);
    }
  }
}

TEST(Winograd, GivesWayAtOnceWhereMostPatchesWouldFailAndNotForBlankRegions) {
  const std::string text = layer("conv", {1, 32, 40, 64}, {64, 32, 3, 3});
  const auto keep = [&](const auto& is_kept) {
    return run_forced(text, [&](Arrays& in) {
      for (Index i = 0; i < in[0].size(); ++i) in[0][i] *= is_kept(i % (Index{40} * 64)) ? 1 : 0;
    });
  };
  EXPECT_GT(keep([](Index position) { return position % 23 == 0; }).steps_down, 0);
  EXPECT_EQ(keep([](Index position) { return position < Index{10} * 64; }).steps_down, 0);
}

TEST(Strassen, FaintRowsAndColumnsKeepTheirRelativeAccuracy) {
  for (const int operand : {0, 1}) {
    const std::string text = layer("linear", {40, 100}, {128, 100}, "",
                                   concat("layer_norm(c, axes=[", 1 - operand, "], eps=1e-20)"));
    const auto fade = [&](Arrays& in) {
      for (Index k = 0; k < 100; ++k) in[operand][300 + k] *= 1e-5f;
    };
    EXPECT_GT(run_forced(text, fade).retreats(), 0);
  }
}

// The columns and the depth end in a short stripe, a short chunk and a short pass.
TEST(Strassen, PairsAreRightWithTooManyRowsForTheCache) {
  using namespace cpu::streamed;
  constexpr Index kColumns = 2 * kStripeRows + 50;
  constexpr Index kDepth = 820;
  const Index rows = 37 + cpu_info().l2_bytes / kDepth / 2;
  Random random(0);
  Arrays in =
      random_inputs(ir::parse(layer("linear", {rows, kDepth}, {kColumns, kDepth}), "test"), random);
  std::vector<float> x = in[0].values();
  std::vector<float> w = in[1].values();
  const Shape strides = {kDepth, 1};
  for (const cpu::Kernels* kernels : all_kernels()) {
    BlockOperand xs(*kernels, 1, kDepth);
    BlockOperand ws(*kernels, 1, kDepth);
    xs.reset({x.data(), &strides}, std::array{Range{0, rows}});
    ws.reset({w.data(), &strides}, std::array{Range{0, kColumns}});
    const Buffer y = allocate(xs.padded_rows() * ws.padded_rows());
    BlockResult result(*kernels, true, xs, ws);
    result.start(y.get(), {});
    PairedProducts(*kernels, 1, xs, ws).multiply(result);
    double worst = 0;
    for (Index i = 0; i < rows * kColumns; i += 7) {
      const Index row = i / kColumns;
      const Index column = i % kColumns;
      double sum = 0;
      for (Index k = 0; k < kDepth; ++k)
        sum += double{x[row * kDepth + k]} * w[column * kDepth + k];
      const float got = y.get()[(column / 16 * xs.padded_rows() + row) * 16 + column % 16];
      worst = std::max(worst, error_ratio(got, sum));
    }
    EXPECT_LT(worst, 1) << kernels->name;
  }
}

// Their energies are ordinary, but their sums are not.
TEST(Strassen, WeightsOfOneSignHarmNoOtherColumn) {
  const auto align = [](Arrays& in) {
    apply(in[0], [](float x) { return 3 + x; });
    for (Index k = 0; k < 4096; ++k) in[1][k] = 0.04f;
  };
  EXPECT_GT(run_forced(layer("linear", {20, 4096}, {48, 4096}), align).retreats(), 0);
}

TEST(StreamedWeights, RandomLayersMatchReferenceWithNanAndInfToo) {
  for (Index seed = 0; seed < from_environment("TAILFUSE_GRAPHS", 400) / 10 && !HasFailure();
       ++seed) {
    Random random(seed);
    const ir::Graph graph = ir::parse(random_linear(random), "test");
    Arrays inputs = random_inputs(graph, random);
    if (random.one_in(3)) {
      Array& spoilt = inputs[random.between(0, 1)];
      spoilt[random.between(0, spoilt.size() - 1)] = random.pick<float>({NAN, INFINITY});
    }
    const auto expected = reference_outputs(graph, inputs);
    for (const cpu::Kernels* kernels : all_kernels()) {
      Outcome outcome;
      expect_outputs(graph, inputs, expected,
                     {.kernels = kernels,
                      .rewrites = {{"stream_weights", true}},
                      .upset = random.one_in(3) ? nullptr : &random,
                      .outcome = &outcome});
      EXPECT_NE(outcome.plan.find("# streamed"), std::string::npos) << outcome.plan;
    }
  }
}

}  // namespace
}  // namespace tailfuse::testing
