// What whole networks need: joins, gathers, intakes, narrow contractions and shared memory.
#include <gtest/gtest.h>

#include <cmath>

#include "base/parallel.h"
#include "cpu/executable.h"
#include "cpu/schedule/passes.h"
#include "ir/text_form.h"
#include "rewrite/rewrite.h"
#include "support/harness.h"

namespace tailfuse::testing {
namespace {

Index steps_with(const cpu::Schedule& plan, ir::Op op) {
  Index count = 0;
  for (const cpu::Stage& stage : plan.stages)
    count += std::ranges::count(stage.steps, op,
                                [&](const cpu::Step& step) { return plan.graph[step.node].op; });
  return count;
}

TEST(Join, ADenseBlockSharesOneBufferAndCopiesNothing) {
  const std::string text = R"(
    x = input f32[2, 5, 6, 7]
    u = param f32[16, 5, 3, 3]
    v = param f32[16, 16, 3, 3]
    w = param f32[8, 32, 3, 3]
    z = param f32[3, 40, 1, 1]
    a = conv(x, u, padding=1)
    b = conv(a, v, padding=1)
    ab = concat(a, b, axes=1)
    c = conv(ab, w, padding=1)
    abc = concat(a, b, c, axes=1)
    y = conv(abc, z)
    return y)";
  expect_matches_reference(text);
  const cpu::Schedule plan = plan_for(text);
  EXPECT_EQ(length(plan.stages), 4);
  EXPECT_EQ(steps_with(plan, ir::Op::copy), 0);
  EXPECT_EQ(plan.workspace_floats, 2 * 40 * 6 * 7);
}

TEST(Join, CopiesInputsRepeatsAndOutputsAndSkipsEmptyParts) {
  expect_matches_reference(R"(
    x = input f32[3, 4, 5]
    none = input f32[3, 4, 0]
    t = tanh(x)
    j = concat(t, x, none, t, axes=-1)
    k = concat(j, j, axes=0)
    return t, k, j)");
}

TEST(PixelShuffle, IsWrittenInPlaceByTheConvolution) {
  for (const std::string end : {"return s", "y = conv(s, v)\nreturn y"}) {
    const std::string text = R"(
      x = input f32[2, 6, 5, 7]
      w = param f32[27, 6, 3, 3]
      v = param f32[5, 3, 1, 1]
      c = conv(x, w, padding=1)
      t = tanh(c)
      split = reshape(t, shape=[2, 3, 3, 3, 5, 7])
      moved = permute(split, axes=[0, 1, 4, 2, 5, 3])
      s = reshape(moved, shape=[2, 3, 15, 21])
    )" + end;
    expect_matches_reference(text);
    EXPECT_EQ(steps_with(plan_for(text), ir::Op::copy), 0);
  }
}

TEST(Interpolation, TurnsAPictureRowMajorBeforeItIsLargest) {
  const std::string text = R"(
    x = input f32[1, 4, 5, 6]
    w = param f32[21, 4, 1, 1]
    c = conv(x, w)
    y = upsample_linear(c, shape=[20, 24])
    return y)";
  expect_matches_reference(text);
  const cpu::Schedule plan = plan_for(text);
  const ir::Id before = plan.graph[plan.graph.outputs()[0]].operands[0];
  EXPECT_EQ(plan.graph[before].op, ir::Op::interpolate);
  EXPECT_EQ(plan.placements[before].strides.back(), 1);
}

TEST(Intake, ANormAnActivationAnUpsamplingAndAPadNeedNoPassOfTheirOwn) {
  for (const char* pad : {"pad", "reflect_pad", "replicate_pad", "circular_pad"}) {
    const std::string text = concat(R"(
      x = input f32[2, 20, 5, 6]
      g = input f32[20]
      w = param f32[18, 20, 3, 3]
      n = group_norm(x, g, g, groups=4)
      s = silu(n)
      u = upsample(s, shape=[10, 15])
      p = )",
                                    pad, R"((u, before=[1, 2], after=[2, 0])
      y = conv(p, w)
      return y)");
    for (const bool winograd : {false, true})
      expect_matches_reference(text, {}, {{"winograd", winograd}});
    const cpu::Schedule plan = plan_for(text);
    EXPECT_EQ(length(plan.stages.back().intake.nodes), 5);
    EXPECT_LT(plan.workspace_floats, 200);  // The statistics.
  }
}

TEST(Intake, AFillIsNotTouchedByTheOpsBeforeItButIsByThoseAfter) {
  expect_matches_reference(R"(
    x = input f32[1, 3, 9]
    w = param f32[4, 3, 3]
    a = sigmoid(x)
    p = pad(a, before=2, fill=-3)
    b = exp(p)
    q = pad(b, after=1)
    y = conv(q, w)
    return y)");
}

TEST(FoldUpsample, HoldsForFiniteValuesAndGivesWayToInf) {
  const std::string text = R"(
    x = input f32[1, 5, 4, 6]
    w = param f32[7, 5, 3, 2]
    u = upsample(x, shape=[8, 18])
    y = conv(u, w, padding=[1, 0])
    return y)";
  const std::map<std::string, bool> forced = {{"fold_upsample", true}};
  EXPECT_EQ(length(rewrite::run(ir::parse(text, "test"), forced, true).notes), 1);
  expect_matches_reference(text, {}, forced);
  expect_matches_reference(text, [](Arrays& inputs) { inputs[0][33] = INFINITY; }, forced);
}

TEST(NarrowGroups, MatchForAnyWidthOfGroup) {
  for (const auto& [groups, ins, outs] :
       {std::array{32, 1, 1}, {21, 1, 1}, {9, 4, 4}, {7, 2, 3}, {5, 1, 7}}) {
    const std::string x = concat("x = input f32[2, ", groups * ins, ", 7, 9]\n");
    const std::string rest =
        concat(", stride=[1, 2], padding=1, groups=", groups, ")\ny = clamp(c, -1, 0.5)\nreturn y");
    const std::string forward =
        concat(x, "w = param f32[", groups * outs, ", ", ins, ", 3, 3]\nc = conv(x, w", rest);
    expect_matches_reference(forward, [](Arrays& inputs) { inputs[0][70] = NAN; });
    expect_matches_reference(concat(x, "w = param f32[", groups * ins, ", ", outs,
                                    ", 3, 3]\nc = conv_transpose(x, w", rest));
    const char* const method = ins == outs ? "sliding along" : "each lane on its own input";
    EXPECT_NE(describe(plan_for(forward)).find(method), std::string::npos);
  }
}

// Convolutions of any geometry over few or many samples, with pools and residuals. Some of those
// come from far outside the window.
std::string random_chain(Random& random) {
  const Index channels = random.pick<Index>({3, 16, 32});
  const Index width = random.between(2, 4);
  std::string text = concat("y0 = input f32[", random.pick<Index>({1, 1, 3}), ", ", channels, ", ",
                            random.between(9, 24), ", ", width, "]\n");
  for (int i = 0; i < 4; ++i) {
    const Index taps = random.pick<Index>({1, 3, 3, 5});
    const Index dilation = random.pick<Index>({1, 1, 2});
    const Index stride = random.pick<Index>({1, 1, 1, 2});
    const std::string x = concat("y", i);
    text += concat("w", i, " = param f32[", channels, ", ", channels, ", ", taps, ", 1]\n");
    text += concat("c", i, random.one_in(3) ? " = conv_transpose(" : " = conv(", x, ", w", i,
                   ", stride=[", stride, ", 1], dilation=[", dilation, ", 1], padding=[",
                   taps / 2 * dilation, ", 0])\n");
    text += concat("top", i, " = slice(", x, ", shape=[1, ", channels, ", 1, ", width, "])\n");
    text += concat("y", i + 1, " = ",
                   stride == 1 && random.one_in(2) ? concat("add(c", i, ", ", x, ")")
                   : random.one_in(4)              ? concat("add(c", i, ", top", i, ")")
                   : random.one_in(3)
                       ? concat("avg_pool(c", i, ", window=[3, 1], stride=1, padding=[1, 0])")
                       : concat("tanh(c", i, ")"),
                   "\n");
  }
  return text + "return y4";
}

TEST(Bands, OverwriteOnlyWhatNoTileWillRead) {
  const Index count = from_environment("TAILFUSE_GRAPHS", 400) / 4;
  Index banded = 0;
  for (Index seed = 0; seed < count && !HasFailure(); ++seed) {
    Random random(seed);
    const ir::Graph graph = ir::parse(random_chain(random), "test");
    const Arrays inputs = random_inputs(graph, random);
    Outcome outcome;
    expect_outputs(
        graph, inputs, reference_outputs(graph, inputs),
        {.rewrites = {{"winograd", random.one_in(2)}}, .upset = &random, .outcome = &outcome});
    banded += outcome.plan.find("bands") != std::string::npos ? 1 : 0;
  }
  EXPECT_GT(banded, count / 4);
}

// A patch that reaches past its tile mixes what lies there into the rounding of its outputs.
TEST(Bands, ChangeNoBitUnderWinograd) {
  std::string text = "y0 = input f32[1, 16, 400, 4]\nw = param f32[16, 16, 3, 1]\n";
  for (int i = 0; i < 4; ++i) {
    text += concat("c", i, " = conv(y", i, ", w, padding=[1, 0])\n", "y", i + 1, " = max_pool(c", i,
                   ", window=[3, 1], stride=1, padding=[1, 0])\n");
  }
  const cpu::Kernels& kernels = cpu::best_kernels();
  cpu::Schedule plan =
      plan_for(text + "return y4", cpu::machine_for(kernels, 1), {.forced = {{"winograd", true}}});
  for (cpu::Stage& stage : plan.stages) {
    Axes tile = stage.domain;
    tile[2] = 1;
    cpu::set_tile(plan.graph, tile, stage);
  }
  Random random(0);
  Arrays inputs = random_inputs(plan.graph, random);
  const auto result = [&](cpu::Use use) {
    cpu::lay_out_with_bands(plan, 1, use);
    Array out(plan.graph[plan.graph.outputs()[0]].shape);
    const std::vector<void*> buffers = {&inputs[0][0], &inputs[1][0], &out[0]};
    cpu::Executable(plan, kernels).run(buffers, 1, nullptr);
    return out.values();
  };
  const std::vector<float> apart = result(cpu::Use::never);
  EXPECT_EQ(result(cpu::Use::wherever_possible), apart);
  EXPECT_FALSE(plan.stages[1].bands.empty());
}

TEST(Bands, NearlyHalveTheMemoryOfALargeChain) {
  std::string text = "y0 = input f32[1, 32, 512, 512]\nw = param f32[32, 32, 3, 3]\n";
  for (int i = 0; i < 5; ++i) text += concat("y", i + 1, " = conv(y", i, ", w, padding=1)\n");
  constexpr Index kTensor = Index{32} * 512 * 512;
  const auto floats = [&](cpu::Use use) {
    return plan_for(text + "return y5", {},
                    {.forced = {{"winograd", false}, {"carry_rows", false}}, .otherwise = use})
        .workspace_floats;
  };
  EXPECT_EQ(floats(cpu::Use::never), 2 * kTensor);
  EXPECT_LT(floats(cpu::Use::if_it_pays), kTensor * 5 / 4);
}

TEST(FewOutputs, TakeDotProductsThatIgnoreWhatLiesPastAWindow) {
  for (const auto& [ins, outs] : {std::array{32, 1}, {21, 2}, {48, 3}, {64, 4}}) {
    const std::string text = concat("x = input f32[1, ", ins, ", 6, 11]\nw = param f32[", outs,
                                    ", ", ins, ", 3, 3]\ny = conv(x, w, padding=1)\nreturn y");
    expect_matches_reference(text, [](Arrays& inputs) { inputs[0][27] = INFINITY; },
                             {{"winograd", false}});
    EXPECT_NE(describe(plan_for(text, {.vector_width = 16})).find("by dot products"),
              std::string::npos);
  }
}

// The sum takes the place of `a`, which the micro-kernel must read before it writes there.
TEST(Residual, IsAddedInRegistersAndInPlace) {
  for (const char* tail : {"s = add(c, a)\nr = relu(s)", "s = tanh(c)\nr = add(s, a)"}) {
    const std::string text = concat(R"(
      x = input f32[1, 8, 5, 6]
      u = param f32[32, 8, 1, 1]
      v = param f32[48, 32, 1, 1]
      w = param f32[32, 48, 1, 1]
      a = conv(x, u)
      b = conv(a, v)
      c = conv(b, w)
    )",
                                    tail, "\ny = conv(r, v)\nreturn y");
    expect_matches_reference(text, [](Arrays& inputs) { inputs[0][3] = NAN; });
    const cpu::Schedule plan = plan_for(text);
    const bool absorbs = plan.stages[2].contraction.value().finish.addend >= 0;
    EXPECT_EQ(absorbs, std::string(tail).starts_with("s = add"));
    EXPECT_EQ(length(plan.workspaces), absorbs ? 2 : 3);
  }
}

TEST(Hardswish, RunsInRegistersUnderEveryKindOfKernel) {
  for (const auto& [weights, more] : {std::pair{"48, 24, 1, 1", ""},
                                      {"24, 24, 3, 3", ", padding=1"},
                                      {"24, 1, 3, 3", ", groups=24"},
                                      {"48, 1, 2, 2", ", groups=24"}}) {
    const std::string text = concat("x = input f32[2, 24, 9, 19]\nw = param f32[", weights,
                                    "]\nc = conv(x, w", more, ")\ny = hardswish(c)\nreturn y");
    EXPECT_TRUE(plan_for(text).stages[0].layer().finish.clamp.is_hardswish) << weights;
    for (const char* forced : {"winograd", "paired_products", "planar"}) {
      for (const float odd : {0.0f, NAN, -INFINITY}) {
        const auto widen = [&](Arrays& in) {
          for (Index i = 0; i < in[0].size(); ++i) in[0][i] = i == 40 ? odd : 5 * in[0][i];
        };
        expect_matches_reference(text, widen, {{forced, true}});
      }
    }
  }
}

std::string gated_layer(Index depth, Index channels, const char* gate, Index samples = 1) {
  return concat("x = input f32[", samples, ", ", depth, ", 23, 25]\ns = input f32[", samples, ", ",
                depth, ", 1, 1]\nw = param f32[", channels, ", ", depth, ", 1, 1]\ng = ", gate,
                "\nm = mul(g, x)\ny = conv(m, w)\nreturn y");
}

TEST(Gates, AreAppliedByTheMethodWhereTheyCannotOverflow) {
  Random random(3);
  const auto applies = [&](const std::string& text, bool pairs, float odd) {
    const ir::Graph graph = ir::parse(text, "test");
    Arrays inputs = random_inputs(graph, random, Layout::channels_last);
    inputs[1][2] = odd;
    Outcome outcome;
    for (const cpu::Kernels* kernels : all_kernels()) {
      for (Random* upset : {&random, static_cast<Random*>(nullptr)}) {
        outcome = {};
        expect_outputs(graph, inputs, reference_outputs(graph, inputs),
                       {.kernels = kernels,
                        .rewrites = {{"paired_products", pairs}, {"planar", false}},
                        .frozen = true,
                        .upset = upset,
                        .outcome = &outcome});
      }
    }
    return outcome.plan.find("by the method") != std::string::npos;
  };
  for (const bool pairs : {false, true}) {
    // With many cores, the direct method leaves the gates in the intake.
    const auto expected = [&](Index channels) {
      return pairs || Index{23} * 25 >= 3 * channels * usable_cores();
    };
    for (const auto& [depth, channels] : {std::array{32, 16}, {21, 24}, {40, 8}, {300, 32}}) {
      for (const float odd : {0.5f, -200.0f, NAN}) {
        EXPECT_EQ(applies(gated_layer(depth, channels, "sigmoid(s)"), pairs, odd),
                  expected(channels));
      }
    }
    EXPECT_EQ(applies(gated_layer(24, 8, "clamp(s, 0, 1)"), pairs, 0), expected(8));
    EXPECT_FALSE(applies(gated_layer(24, 8, "relu(s)"), pairs, 3));
    EXPECT_FALSE(applies(gated_layer(24, 8, "clamp(s, 0, 1e30)"), pairs, 3));
  }
}

TEST(Gates, OfEachCallAndSampleAreItsOwn) {
  const std::string text = gated_layer(24, 8, "hardsigmoid(s)", 3);
  const ir::Graph graph = ir::parse(text, "test");
  Random random(4);
  for (const bool splits : {false, true}) {
    const Program program =
        compile(Graph::parse(text), {.rewrites = {{"split_batch", splits}}, .freeze = true});
    Arrays inputs = random_inputs(graph, random, Layout::channels_last);
    for (int call = 0; call < 3; ++call) {
      for (Index i = 0; i < inputs[1].size(); ++i)
        inputs[1][i] = static_cast<float>(3 * random.signed_unit());
      expect_close(run(program, Graph::parse(text), inputs), reference_outputs(graph, inputs));
    }
  }
}

TEST(Workspaces, AChainOfAnyLengthNeedsRoomForTwoValues) {
  std::string text = "v0 = input f32[1, 16, 8, 8]\nw = param f32[16, 16, 3, 3]\n";
  for (int i = 0; i < 30; ++i) text += concat("v", i + 1, " = conv(v", i, ", w, padding=1)\n");
  EXPECT_EQ(plan_for(text + "return v30").workspace_floats, 2 * 16 * 8 * 8);
}

TEST(Freeze, FoldsANormOnceAndFollowsItsStatistics) {
  const Graph graph = Graph::parse(R"(
    x = input f32[1, 4, 6, 6]
    w = param f32[5, 4, 3, 3]
    scale = param f32[5]
    e = exp(scale)
    s = reshape(e, shape=[5, 1, 1])
    c = conv(x, w)
    y = mul(c, s)
    return y, e)");
  const ir::Graph ir = ir::parse(graph.text(), "test");
  const Program program = compile(graph, {.freeze = true});
  EXPECT_EQ(program.explain().find("exp("), std::string::npos);
  EXPECT_EQ(program.explain().find("mul("), std::string::npos);
  Random random(0);
  Arrays inputs = random_inputs(ir, random);
  for (const float scale : {0.5f, 0.5f, -2.0f, INFINITY, 1.0f}) {
    inputs[2][3] = scale;
    const auto expected = reference_outputs(ir, inputs);
    const Arrays got = run(program, graph, inputs);
    for (int o = 0; o < length(got); ++o) {
      for (Index i = 0; i < got[o].size(); ++i)
        ASSERT_LE(error_ratio(got[o][i], expected[o][i]), 1) << scale;
    }
  }
}

TEST(Movement, ErrorsNameTheCause) {
  const auto error = [](const char* line) {
    return error_of([&] {
      ir::parse(concat("x = input f32[2, 3]\nv = input f32[3, 3]\ny = ", line, "\nreturn y"), "t");
    });
  };
  EXPECT_EQ(error("slice(x, start=[0, 1], shape=[2, 2], stride=[1, 2])"),
            "t:3: slice: 2 elements from 1 in steps of 2 leave axis 1 of x, which has 3");
  EXPECT_EQ(error("concat(x, v, axes=1)"),
            "t:3: concat: v of shape [3, 3] does not join x of shape [2, 3] along axis 1");
  EXPECT_EQ(error("reflect_pad(x, before=3)"),
            "t:3: reflect_pad: axis 1 of x has 3 elements, so it takes a padding of at most 2");
  EXPECT_EQ(error("upsample(x, shape=[4, 6])"),
            "t:3: upsample: x of shape [2, 3] must have rank 3 or more");
  EXPECT_EQ(error("pad(x)"), "t:3: pad: before or after is missing");
}

// The padding of a band's last cell must not land on the next band's input.
TEST(Network, BandsLeaveRoomForSpareChannels) {
  const ir::Graph graph = ir::parse(
      "x = input f32[3, 40, 5]\nw = param f32[38, 70, 4]\nv = param f32[38, 8]\np = avg_pool(x, "
      "window=[3, 1], stride=[1, 1])\n"
      "c = conv_transpose(p, w)\ny = linear(c, v)\nreturn y",
      "test");
  Random random(0);
  const Arrays inputs = random_inputs(graph, random);
  const auto expected = reference_outputs(graph, inputs);
  for (int trial = 0; trial < 30 && !HasFailure(); ++trial)
    expect_outputs(graph, inputs, expected, {.upset = &random});
}

}  // namespace
}  // namespace tailfuse::testing
