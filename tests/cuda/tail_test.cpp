#include <cmath>

#include "cuda/gpu.h"
#include "ir/op.h"

namespace tailfuse::testing {
namespace {

using Tail = Gpu;

// `y` is [2, 20, 9, 70], which takes several tiles along both axes.
std::string after_convolution(const std::string& tail) {
  return "x = input f32[2, 8, 11, 72]\nw = param f32[20, 8, 3, 3]\nb = param f32[20]\n"
         "y = conv(x, w, b)\n" +
         tail;
}

TEST_F(Tail, EveryFormulaMatches) {
  std::string text =
      "x = input f32[3, 16]\nw = param f32[24, 16]\ny = linear(x, w)\n"
      "z = input f32[3, 24]\nhalf = sigmoid(z)\n";
  std::vector<std::string> results;
  for (const ir::OpInfo& op : ir::all_ops()) {
    if (!op.maps_floats() && !op.has(ir::kCompares)) continue;
    const std::string name(op.name);
    const bool wants_positive =
        name.starts_with("log") || name.ends_with("sqrt") || name == "pow" || name == "tan";
    text += concat(name, " = ", name, wants_positive ? "(half" : "(y",
                   op.min_operands > 1 ? ", half" : "", op.min_operands > 2 ? ", 0.7)\n" : ")\n");
    results.push_back(op.maps_floats() ? name : name + "_choice");
    if (!op.maps_floats()) text += concat(results.back(), " = where(", name, ", y, 9)\n");
  }
  expect_matches(concat(text, "return ", join(results)));
}

TEST_F(Tail, WidePoolsTakeInNeighbouringLanes) {
  const std::string plan = expect_matches(after_convolution(R"(
    a = avg_pool(y, window=[2, 4])
    r = input f32[2, 20, 4, 17]
    s = add(a, r)
    m = max_pool(s, window=[1, 2])
    return y, m)"));
  EXPECT_FALSE(mentions(plan, "generic")) << plan;
}

TEST_F(Tail, OverlappingPoolsAndChannelSoftmaxAreStaged) {
  const std::string plan = expect_matches(after_convolution(R"(
    p = max_pool(y, window=[3, 3], stride=2, padding=1, ceil_mode=true)
    s = softmax(p, axes=1)
    a = adaptive_avg_pool(s, shape=[2, 5])
    return a)"));
  EXPECT_TRUE(mentions(plan, "generic_max_pool")) << plan;
}

TEST_F(Tail, SoftmaxOfARaggedRowClosesInItsTile) {
  const std::string plan = expect_matches(after_convolution("s = softmax(y)\nreturn s"));
  EXPECT_FALSE(mentions(plan, "stage 2")) << plan;
}

TEST_F(Tail, NormsMergeTheirStatisticsAcrossTilesAndFinishInPlace) {
  for (const char* norm : {"batch_norm(y)", "group_norm(y, groups=5)"}) {
    const std::string plan = expect_matches(after_convolution(concat("n = ", norm, "\nreturn n")));
    EXPECT_TRUE(mentions(plan, "merged across tiles")) << plan;
    EXPECT_FALSE(mentions(plan, "stage 3") || mentions(plan, "tailfuse_centred")) << plan;
    EXPECT_TRUE(mentions(plan, "workspace 0.0")) << plan;  // Less than y's 0.1 MB.
  }
}

TEST_F(Tail, VarianceSurvivesALargeMean) {
  expect_matches(after_convolution("n = instance_norm(y)\nl = layer_norm(y)\nreturn n, l"),
                 [](Arrays& inputs) {
                   for (Index i = 0; i < inputs[2].size(); ++i) inputs[2][i] = 100;
                 });
}

TEST_F(Tail, LogsumexpOfALinearLayerNeverStoresItsRows) {
  allow_recomputing();
  const std::string plan = expect_matches(R"(
    x = input f32[70, 24]
    w = param f32[600, 24]
    b = param f32[600]
    y = linear(x, w, b)
    t = logsumexp(y, axes=[1])
    return t)",
                                          [](Arrays& inputs) {
                                            for (Index i = 0; i < 300; ++i)
                                              inputs[2][i] = -INFINITY;  // Whole tiles of it.
                                            inputs[0][30] = INFINITY;
                                          });
  EXPECT_FALSE(mentions(plan, "linear(x, w, b)  # stored")) << plan;
}

TEST_F(Tail, ARowOfEqualValuesNormalisesToZeroWhateverItsBias) {
  expect_matches(
      "x = input f32[1, 8, 2, 64]\nw = param f32[8, 8, 1, 1]\nb = param f32[8]\n"
      "y = conv(x, w, b)\nn = layer_norm(y)\nreturn n",
      [](Arrays& inputs) {
        for (Index i = 0; i < inputs[0].size(); ++i) inputs[0][i] = 0.3f;
        for (Index i = 0; i < inputs[2].size(); ++i) inputs[2][i] = 1000.1f;
      });
}

TEST_F(Tail, LoneNormsAndSoftmaxesReadTheirInputOnce) {
  for (const char* tail :
       {"g = param f32[300]\ns = add(x, x)\ny = layer_norm(s, g, g)\nreturn y, s",
        "y = softmax(x)\nreturn y", "g = param f32[6]\ny = group_norm(x, g, g, groups=2)\nreturn y",
        "y = log_softmax(x, axes=1)\nreturn y"}) {
    const std::string plan = expect_matches(concat("x = input f32[3, 6, 300]\n", tail));
    EXPECT_TRUE(mentions(plan, "tailfuse_rows") && !mentions(plan, "stage 2")) << plan;
  }
}

TEST_F(Tail, WarpsShareLongRowsThatLieSideBySide) {
  for (const int channels : {33, 130, 1000}) {
    const std::string plan = expect_matches(
        concat("x = input f32[2, ", channels, ", 5, 7]\nv = variance(x, axes=[1], keepdim=true)\n",
               "m = mul(x, v)\ny = softmax(m, axes=1)\nreturn y"));
    EXPECT_TRUE(mentions(plan, "tailfuse_rows") && !mentions(plan, "stage 2")) << plan;
  }
}

TEST_F(Tail, FewLongSumsAreSplitAmongWarps) {
  const std::string plan =
      expect_matches("x = input f32[3, 19001]\nv = variance(x, axes=[1])\nreturn v");
  EXPECT_TRUE(mentions(plan, "tailfuse_centred_variance_parts")) << plan;
}

TEST_F(Tail, AFailedProbeTakesTheOtherVariant) {
  options.rewrites = {{"fold_sum", true}};
  for (const float first : {1.0f, INFINITY}) {
    allow_recomputing();
    const std::string plan = expect_matches(R"(
      x = input f32[2, 8, 5, 9]
      w = param f32[8, 20, 3, 3]
      y = conv_transpose(x, w, stride=2, padding=1)
      m = mean(y, axes=[2, 3])
      return m)",
                                            [&](Arrays& inputs) { inputs[0][12] = first; });
    EXPECT_TRUE(mentions(plan, "span_sum") && mentions(plan, "tailfuse_probe")) << plan;
  }
}

TEST_F(Tail, AFailedGuardTakesTheOtherVariant) {
  const std::string text = after_convolution(R"(
    scale = input f32[20, 1, 1]
    s = mul(y, scale)
    p = max_pool(s, window=[2, 2])
    return p)");
  for (const float last : {0.5f, -0.5f}) {
    const std::string plan = expect_matches(text, [&](Arrays& inputs) {
      for (Index i = 0; i < 20; ++i) inputs[3][i] = i < 19 ? std::abs(inputs[3][i]) : last;
    });
    EXPECT_TRUE(mentions(plan, "checked on each call: scale is positive and finite")) << plan;
  }
}

}  // namespace
}  // namespace tailfuse::testing
