#include "rewrite/rewrite.h"

#include <gtest/gtest.h>

#include <cmath>

#include "ir/text_form.h"
#include "support/harness.h"

namespace tailfuse::testing {
namespace {

std::string graph_with(const std::string& lines) {
  return "x = input f32[2, 4, 6, 6]\nchannel = param f32[4, 1, 1]\ncolumn = param f32[6]\n" +
         lines + "\nreturn y";
}

// Checks the result too.
std::string notes_for(const std::string& lines) {
  expect_matches_reference(graph_with(lines));
  return join(rewrite::run(ir::parse(graph_with(lines), "test"), {}, true).notes, "; ");
}

// With one rewrite forced on, and with Inf or NaN in each source in turn.
std::string forced_notes(const std::string& name, const std::string& text) {
  const ir::Graph graph = ir::parse(text, "test");
  expect_matches_reference(text, {}, {{name, true}});
  const Program program = compile(Graph::parse(text), {.rewrites = {{name, true}}});
  Random random(2);
  for (int source = 0; source < length(graph.sources()); ++source) {
    for (const float hostile : {INFINITY, NAN}) {
      Arrays inputs = random_inputs(graph, random);
      inputs[source][inputs[source].size() / 2] = hostile;
      const std::vector<float> got = run(program, Graph::parse(text), inputs)[0].values();
      const auto expected = reference_outputs(graph, inputs)[0];
      EXPECT_TRUE(std::ranges::equal(got, expected,
                                     [](float a, double b) { return error_ratio(a, b) <= 1; }))
          << hostile << " in source " << source << " of " << text;
    }
  }
  std::vector<std::string> notes = rewrite::run(graph, {{name, true}}, true).notes;
  std::erase_if(notes, [&](const std::string& note) { return !note.starts_with(name); });
  return join(notes, "; ");
}

std::string after(const std::string& contraction, const std::string& lines) {
  return graph_with("w = param f32[4, 4, 3, 3]\nb = param f32[4]\nx2 = param f32[8, 6]\nc = " +
                    contraction + "\n" + lines);
}

TEST(FoldSum, TakesBatchChannelsAndPositions) {
  for (const char* c : {"conv(x, w, b)", "conv(x, w, b, stride=2, padding=2, dilation=2)",
                        "conv_transpose(x, w, b)",
                        "conv_transpose(x, w, b, stride=2, padding=1, output_padding=1)"}) {
    for (const char* y : {"y = sum(c)", "y = mean(c, axes=[2, 3])", "y = sum(c, axes=[0, 2])",
                          "y = mean(c, axes=[1])"})
      EXPECT_TRUE(forced_notes("fold_sum", after(c, y)).starts_with("fold_sum: the ")) << c << y;
  }
  EXPECT_EQ(forced_notes("fold_sum", after("conv(x, w)", "t = tanh(c)\ny = sum(t)")), "");
}

std::string strided(const char* op, const Shape& x, const Shape& w, const char* attributes) {
  return concat("x = input f32", x, "\nw = param f32", w, "\nb = param f32[",
                w[op == std::string("conv") ? 0 : 1], "]\ny = ", op, "(x, w, b, ", attributes,
                ")\nreturn y");
}

std::string cpu_notes(const std::string& text, const std::map<std::string, bool>& forced = {}) {
  expect_matches_reference(text, {}, forced);
  return join(rewrite::run(ir::parse(text, "test"), forced, true,
                           {.interprets = true, .has_winograd = true})
                  .notes,
              "; ");
}

TEST(HoistGather, PassesMapsWhoseOtherOperandsAreTheSameAlongItsAxis) {
  const auto notes = [](const std::string& maps, const Shape& picks, bool is_forced = false) {
    std::map<std::string, bool> forced;
    if (is_forced) forced["hoist_gather"] = true;
    return cpu_notes(
        concat("x = input f32[5, 400]\nrow = input f32[400]\ncolumn = input f32[5, 1]\n",
               "a = input f32", picks, "\nb = abs(a)\nc = mul(b, 17)\n", "i = cast(c, dtype=i64)\n",
               maps, "\ny = gather(t, i, axes=1)\nreturn y"),
        forced);
  };
  const std::string before = "hoist_gather: the gather runs before ";
  EXPECT_EQ(notes("t = log_softmax(x)", {5, 1}), concat(before, "sub; ", before, "sub"));
  EXPECT_EQ(notes("t = sub(column, x)", {5, 3}), before + "sub");
  EXPECT_EQ(notes("t = sub(x, row)", {5, 3}), "");
  EXPECT_EQ(notes("t = sub(row, column)", {5, 3}), "");
  EXPECT_EQ(notes("t = sub(x, column)", {4, 3}), "");
  EXPECT_EQ(notes("t = tanh(x)", {5, 300}), "");
  EXPECT_EQ(notes("t = tanh(x)", {5, 300}, true), before + "tanh");
}

// The zeros that fill a kernel up to whole strides, and those around an input, meet no Inf.
TEST(Phases, OfStridedLayersBecomeChannels) {
  for (const std::string& text :
       {strided("conv", {2, 3, 13, 11}, {5, 3, 7, 4}, "stride=2, padding=[3, 1]"),
        strided("conv", {1, 17, 23}, {4, 17, 5}, "stride=3"),
        strided("conv", {1, 2, 3, 6, 7}, {3, 2, 2, 3, 3}, "stride=[1, 2, 2], padding=1"),
        strided("conv_transpose", {2, 5, 4, 6}, {5, 2, 4, 5},
                "stride=[2, 3], padding=[1, 4], output_padding=[0, 2]"),
        strided("conv_transpose", {1, 9, 7}, {9, 1, 8}, "stride=4, output_padding=3")}) {
    const std::string name =
        text.find("transpose") == std::string::npos ? "split_stride" : "merge_phases";
    EXPECT_TRUE(cpu_notes(text, {{name, true}}).starts_with(name)) << text;
    forced_notes(name, text);
  }
}

TEST(Phases, StayWhereChannelsWouldNotPay) {
  const auto notes = [](const std::string& text) {
    return join(
        rewrite::run(ir::parse(text, "test"), {}, true, {.interprets = true, .has_winograd = true})
            .notes,
        "; ");
  };
  const auto stem = [&](const Shape& x) {
    return notes(strided("conv", x, {64, 3, 7, 7}, "stride=2, padding=3"));
  };
  EXPECT_TRUE(stem({2, 3, 224, 224}).starts_with("split_stride"));
  EXPECT_TRUE(stem({1, 3, 640, 640}).starts_with("split_stride"));
  EXPECT_EQ(stem({1, 3, 224, 224}), "");
  EXPECT_EQ(notes(strided("conv", {1, 128, 56, 56}, {128, 128, 3, 3}, "stride=2, padding=1")), "");
  EXPECT_EQ(notes(strided("conv", {1, 3, 224, 224}, {768, 3, 16, 16}, "stride=16")), "");
  EXPECT_TRUE(notes(strided("conv_transpose", {1, 64, 80, 80}, {64, 1, 2, 2}, "stride=2"))
                  .starts_with("merge_phases"));
  EXPECT_EQ(notes(strided("conv_transpose", {1, 64, 80, 80}, {64, 32, 2, 2}, "stride=2")), "");
}

TEST(AbsorbPad, TakesUnevenPadsAndGivesWayToInf) {
  const auto notes = [](const std::string& pad, const std::string& layer) {
    const std::string text = "tfg 1\nx = input f32[2, 4, 9, 10]\nw = param f32[4, 4, 3, 3]\n" +
                             ("p = pad(x, " + pad + ")\ny = " + layer + "\nreturn y");
    forced_notes("absorb_pad", text);
    const auto forced = Options{.rewrites = {{"absorb_pad", true}}};
    return compile(Graph::parse(text), forced).explain().find("a pad joins") != std::string::npos;
  };
  const std::string end = "before=[0, 0], after=[1, 1]";
  EXPECT_TRUE(notes(end, "conv(p, w, stride=2)"));
  EXPECT_TRUE(notes("before=[1], after=[1]", "conv(p, w, padding=1)"));
  EXPECT_TRUE(notes(end + ", fill=-inf", "max_pool(p, window=[2, 2], stride=1)"));
  EXPECT_FALSE(notes(end, "max_pool(p, window=[2, 2])"));
  EXPECT_FALSE(notes(end + ", fill=1", "conv(p, w)"));
  EXPECT_FALSE(notes("before=[1], after=[0]", "conv(p, w)"));
  EXPECT_FALSE(notes("before=[0], after=[3]", "conv(p, w)"));
  EXPECT_FALSE(notes(end + ", fill=-inf", "max_pool(p, window=[2])"));
}

TEST(AbsorbPad, RandomLayersAreRightUnderEveryAlgorithm) {
  for (Index seed = 0; seed < from_environment("TAILFUSE_GRAPHS", 400) / 4 && !HasFailure();
       ++seed) {
    Random random(seed);
    const Index groups = random.pick<Index>({1, 1, 16});
    Shape x = {random.between(1, 2), random.pick<Index>({3, 8, 32}) * groups};
    if (groups > 1) x[1] = groups;
    Shape w = {groups > 1 ? groups : random.between(1, 40), x[1] / groups};
    Shape before;
    Shape after;
    for (Index axes = random.between(1, 3); axes > 0; --axes) {
      w.push_back(random.between(2, 4));
      x.push_back(random.between(w.back(), 11));
      after.push_back(random.between(0, w.back() - 1));
      before.push_back(random.between(0, std::min(after.back(), w.back() / 2)));
    }
    const bool pools = random.one_in(4);
    const std::string layer = pools ? concat("max_pool(p, window=", Shape(w.begin() + 2, w.end()))
                                    : concat("conv(p, w, groups=", groups);
    expect_matches_reference(
        concat("tfg 1\nx = input f32", x, "\nw = param f32", w, "\np = pad(x, before=", before,
               ", after=", after, pools ? ", fill=-inf" : "", ")\ny = ", layer,
               ", stride=", random.between(1, 2), ")\nreturn y"),
        {},
        {{"absorb_pad", true},
         {random.pick<const char*>({"winograd", "paired_products", "planar", "merge_axes"}),
          true}});
  }
}

TEST(PadAhead, TakesLongKernelsAndGivesWayToInf) {
  const auto notes = [](const Shape& x, const Shape& w, const char* attributes) {
    return cpu_notes(strided("conv", x, w, attributes));
  };
  EXPECT_TRUE(notes({1, 96, 20}, {96, 48, 17}, "padding=8, groups=2").starts_with("pad_ahead"));
  EXPECT_EQ(notes({1, 16, 20}, {4, 16, 7}, "padding=3"), "");
  EXPECT_EQ(notes({1, 16, 20}, {4, 16, 3}, "padding=9, dilation=9"), "");
  EXPECT_EQ(notes({1, 16, 20}, {16, 1, 17}, "padding=8, groups=16"), "");
  forced_notes("pad_ahead", strided("conv", {2, 3, 6}, {4, 3, 9}, "padding=7, stride=2"));
}

std::vector<ir::Op> cpu_ops(const std::string& lines) {
  expect_matches_reference(graph_with(lines), [](Arrays& in) {
    for (Index i = 0; i < in[0].size(); ++i)
      in[0][i] = i == 7 ? INFINITY : i == 9 ? -INFINITY : 3 * in[0][i];
  });
  const ir::Graph graph =
      rewrite::run(ir::parse(graph_with(lines), "test"), {}, true, {.interprets = true}).graph;
  std::vector<ir::Op> ops;
  for (ir::Id id = 0; id < graph.size(); ++id) {
    if (!graph[id].operands.empty() && graph[id].op != ir::Op::reshape) ops.push_back(graph[id].op);
  }
  return ops;
}

TEST(MergeMaps, SpelledOutActivationsAndScalesBecomeOneMap) {
  using ir::Op;
  const std::string ramp = "a = add(x, 3)\nr = clamp(a, 0, 6)\n";
  EXPECT_EQ(cpu_ops(ramp + "m = mul(x, r)\ny = div(m, 6)"), std::vector{Op::hardswish});
  EXPECT_EQ(cpu_ops(ramp + "y = div(r, 6)"), std::vector{Op::hardsigmoid});
  EXPECT_EQ(cpu_ops(ramp + "m = mul(x, r)\nh = div(m, 6)\ny = max_pool(h, window=[2, 2])"),
            (std::vector{Op::hardswish, Op::max_pool}));
  EXPECT_EQ(cpu_ops("h = hardsigmoid(x)\ny = mul(h, x)"), std::vector{Op::hardswish});
  EXPECT_EQ(cpu_ops("m = mul(x, channel)\ny = add(m, column)"), std::vector{Op::mul_add});
  EXPECT_EQ(cpu_ops(ramp + "y = div(r, 5)").size(), 3);
}

TEST(FoldAvgPool, NeedsWholeWindowsAndAStrideThatDivides) {
  const auto folds = [](const char* c, const char* pool) {
    return !forced_notes("fold_avg_pool", after(c, concat("y = avg_pool(c, ", pool, ")"))).empty();
  };
  EXPECT_TRUE(folds("conv(x, w, b, padding=1)", "window=[4, 2]"));
  EXPECT_TRUE(folds("conv_transpose(x, w, b, stride=2, padding=1)", "window=[2, 4]"));
  EXPECT_TRUE(folds("linear(x, x2)", "window=[2, 2]"));
  EXPECT_FALSE(folds("conv_transpose(x, w, b, stride=2)", "window=[3, 3]"));
  EXPECT_FALSE(folds("conv(x, w, b)", "window=[2, 2], padding=1"));
  EXPECT_FALSE(folds("conv(x, w, b)", "window=[3, 3], ceil_mode=true"));
}

TEST(FoldScale, TakesOnlyWhatVariesWithTheChannel) {
  EXPECT_EQ(forced_notes("fold_scale", after("conv_transpose(x, w, b)", "y = mul(channel, c)")),
            "fold_scale: a scale joins the weights of conv_transpose");
  EXPECT_EQ(forced_notes("fold_scale", after("conv(x, w, padding=1)", "y = mul(c, column)")), "");
}

TEST(FoldScale, TakesAPositiveNumberThroughAClampBetweenNumbers) {
  const auto notes = [](const char* clamp, const char* factor) {
    return forced_notes(
        "fold_scale", after("conv(x, w, b)", concat("t = ", clamp, "\ny = mul(t, ", factor, ")")));
  };
  for (const char* clamp : {"relu(c)", "maximum(c, -0.2)", "minimum(c, 0.1)", "clamp(c, 0, 0.3)"}) {
    EXPECT_EQ(notes(clamp, "2.5"), "fold_scale: a scale joins the weights of conv") << clamp;
    for (const char* other : {"-2", "0", "channel"}) EXPECT_EQ(notes(clamp, other), "") << clamp;
  }
  EXPECT_EQ(notes("maximum(c, channel)", "2"), "");
}

TEST(Folds, ApplyUnforcedOnlyWhereTheyPayAndNeverBeforeRounding) {
  const auto notes = [](Index batch, const char* tail, rewrite::Target rounded = {}) {
    const std::string text =
        concat("x = input f32[", batch, ", 512]\nw = param f32[2048, 512]\nc = linear(x, w)\n",
               tail, "\nreturn y");
    return join(rewrite::run(ir::parse(text, "test"), {}, true, rounded).notes, "; ");
  };
  for (const char* tail : {"y = sum(c, axes=[1])", "y = avg_pool(c, window=16)", "y = mul(c, 3)"}) {
    EXPECT_TRUE(notes(40000, tail, {}).starts_with("fold_")) << tail;
    EXPECT_EQ(notes(40000, tail, {.rounds_operands = true}), "") << tail;
    EXPECT_EQ(notes(1, tail), "") << tail;
  }
}

TEST(HoistSum, AveragesBeforeANormIsApplied) {
  const std::string text = graph_with(
      "g = param f32[4]\na = group_norm(x, g, g, groups=2)\ny = mean(a, axes=[1, 2, 3])");
  EXPECT_EQ(
      forced_notes("hoist_sum", text),
      "hoist_sum: the mean is taken before mul_add; hoist_sum: the mean is taken before sub_mul");
}

TEST(HoistAvgPool, LargeMeansAndAddendsDoNotLoseTheirLastBits) {
  for (const char* f : {"batch_norm(x)", "sub(x, channel)"}) {
    expect_matches_reference(graph_with(concat("a = ", f, "\ny = avg_pool(a, window=[3, 3])")),
                             [](Arrays& in) {
                               for (int source = 0; source < 2; ++source) {
                                 for (Index i = 0; i < in[source].size(); ++i)
                                   in[source][i] = 77777.7f;
                               }
                             },
                             {{"hoist_avg_pool", true}});
  }
}

TEST(HoistMaxPool, PassesANorm) {
  EXPECT_EQ(
      forced_notes("hoist_max_pool",
                   graph_with("a = batch_norm(x)\nt = tanh(a)\ny = max_pool(t, window=[2, 2])")),
      "hoist_max_pool: the pool runs before sub_mul, tanh");
}

TEST(HoistMaxPool, PassesMonotoneOpsOfEitherDirection) {
  EXPECT_EQ(
      notes_for("a = tanh(x)\nb = mul(a, -2)\nc = add(channel, b)\ny = max_pool(c, window=[2, 2])"),
      "hoist_max_pool: the pool runs before tanh, mul, add");
  EXPECT_EQ(notes_for("a = neg(x)\nb = sub(1, a)\ny = max_pool(b, window=[3, 3], padding=1)"),
            "hoist_max_pool: the pool runs before neg, sub");
}

TEST(HoistMaxPool, AnAddendNeedsNoGuardAfterABoundedOp) {
  const auto is_guarded = [](const char* scale) {
    const std::string text =
        graph_with(concat("t = tanh(x)\ns = mul(t, ", scale,
                          ")\na = add(s, channel)\ny = max_pool(a, window=[2, 2])"));
    return compile(Graph::parse(text)).explain().find("checked on each call") != std::string::npos;
  };
  EXPECT_FALSE(is_guarded("2"));
  EXPECT_TRUE(is_guarded("1e35"));
}

TEST(HoistMaxPool, StopsWhereThePreconditionFails) {
  for (const char* f : {"gelu(x)", "hardswish(x)", "abs(x)", "sqrt(x)", "mul(x, 0)", "add(x, inf)",
                        "add(x, column)", "mul(x, x)", "leaky_relu(x, -0.5)", "div(1, x)"}) {
    EXPECT_EQ(notes_for(concat("a = ", f, "\ny = max_pool(a, window=[2, 2])")), "") << f;
  }
}

TEST(HoistMaxPool, GuardsOnScalesAndAddendsAreCheckedOnEachCall) {
  for (const char* op : {"mul", "add"}) {
    const std::string text =
        graph_with(concat("a = ", op, "(x, channel)\ny = max_pool(a, window=[2, 2])"));
    const Graph graph = Graph::parse(text);
    const Program program = compile(graph);
    EXPECT_NE(program.explain().find("checked on each call: channel is"), std::string::npos);
    Random random(0);
    Arrays inputs = random_inputs(ir::parse(text, ""), random);
    inputs[0][36] = -INFINITY;
    for (const float value : {2.0f, -2.0f, 0.0f, INFINITY, NAN, 3.0f}) {
      for (Index c = 0; c < 4; ++c) inputs[1][c] = c == 1 ? value : 1;
      const std::vector<float> got = run(program, graph, inputs)[0].values();
      const auto expected = reference_outputs(ir::parse(text, ""), inputs)[0];
      for (int i = 0; i < length(got); ++i)
        ASSERT_LE(error_ratio(got[i], expected[i]), 1) << op << " by " << value;
    }
  }
}

TEST(HoistAvgPool, PassesAffineOpsAlongAxesWhereTheyAreConstant) {
  EXPECT_EQ(
      notes_for(
          "a = layer_norm(x, column, column)\ny = avg_pool(a, window=[2, 4], ceil_mode=true)"),
      "hoist_avg_pool: the pool runs before mul_add");
  EXPECT_EQ(notes_for("a = add(x, channel)\ny = avg_pool(a, window=[3, 3], padding=1, "
                      "count_include_pad=false)"),
            "hoist_avg_pool: the pool runs before add");
  EXPECT_EQ(notes_for("a = add(x, channel)\ny = avg_pool(a, window=[3, 3], padding=1)"), "");
  EXPECT_EQ(notes_for("a = mul(x, column)\ny = avg_pool(a, window=2)"), "");
  EXPECT_EQ(notes_for("a = mul(x, inf)\ny = avg_pool(a, window=2)"), "");
}

TEST(DropNormAddend, DropsOnlyWhatCancels) {
  EXPECT_EQ(notes_for("a = add(x, channel)\ny = layer_norm(a)"),
            "drop_norm_addend: an addend cancels in layer_norm");
  EXPECT_EQ(notes_for("a = sub(x, 3)\ny = group_norm(a, groups=2)"),
            "drop_norm_addend: an addend cancels in group_norm");
  EXPECT_EQ(notes_for("a = add(x, column)\ny = layer_norm(a)"), "");
  EXPECT_EQ(notes_for("a = add(x, channel)\ny = group_norm(a, groups=2)"), "");
  EXPECT_EQ(notes_for("a = sub(3, x)\ny = batch_norm(a)"), "");
  EXPECT_EQ(notes_for("a = add(x, inf)\ny = batch_norm(a)"), "");
}

TEST(DropNormAddend, InfiniteAddendStillGivesNan) {
  expect_matches_reference(graph_with("a = add(x, channel)\ny = instance_norm(a)"),
                           [](Arrays& in) { in[1][2] = INFINITY; });
}

TEST(FoldBias, TakesOnlyWhatVariesWithTheChannel) {
  const std::string conv = "w = param f32[4, 4, 1, 1]\nb = param f32[4]\n";
  const std::string folded = "fold_bias: an addend joins the bias of conv";
  EXPECT_EQ(notes_for(conv + "c = conv(x, w, b)\ny = add(2, c)"), folded);
  EXPECT_EQ(notes_for(conv + "c = conv(x, w)\ny = sub(c, channel)"), folded);
  EXPECT_EQ(notes_for(conv + "c = conv(x, w, b)\ny = sub(channel, c)"), "");
  EXPECT_EQ(notes_for(conv + "c = conv(x, w, b)\ny = add(c, column)"), "");
}

TEST(MultiplyByReciprocal, LeavesDivisorsWithoutANormalReciprocal) {
  EXPECT_EQ(notes_for("y = div(x, 3)"),
            "multiply_by_reciprocal: a division by 3 becomes a product");
  EXPECT_EQ(notes_for("y = div(x, 3e38)"), "");
  EXPECT_EQ(notes_for("y = div(x, 0)"), "");
}

TEST(SinkReshape, TailFusesAcrossMergedAxes) {
  const std::string text = R"(
      x = input f32[2, 3, 5]
      w = param f32[20, 5]
      rows = reshape(x, shape=[6, 5])
      c = linear(rows, w)
      back = reshape(c, shape=[2, 3, 20])
      t = tanh(back)
      flat = reshape(t, shape=[6, 20])
      y = softmax(flat)
      return y)";
  expect_matches_reference(text);
  EXPECT_EQ(plan_for(text).stages.size(), 1);
}

TEST(Rewrites, CanBeTurnedOffByName) {
  const ir::Graph graph = ir::parse(graph_with("y = div(x, 3)"), "test");
  EXPECT_TRUE(rewrite::run(graph, {{"multiply_by_reciprocal", false}, {"winograd", false}}, true)
                  .notes.empty());
  EXPECT_TRUE(error_of([&] {
                compile(Graph::parse(graph_with("y = div(x, 3)")), {.rewrites = {{"hoist", true}}});
              }).starts_with("option rewrites: unknown rewrite 'hoist'"));
}

TEST(Probe, WatchesAScalar) {
  expect_matches_reference(
      "x = input f32[3, 7]\ns = variance(x)\nm = add(s, x)\ny = layer_norm(m)\nreturn y", {},
      {{"drop_norm_addend", true}});
}

}  // namespace
}  // namespace tailfuse::testing
