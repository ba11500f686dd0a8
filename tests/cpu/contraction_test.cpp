#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cmath>

#include "support/harness.h"

namespace tailfuse::testing {
namespace {

std::string contraction(const char* op, const Shape& x, const Shape& w, Index channels,
                        const char* attributes = "") {
  return concat("x = input f32", x, "\nw = param f32", w, "\nb = param f32[", channels,
                "]\ny = ", op, "(x, w, b, ", attributes, ")\nreturn y");
}

TEST(Linear, DepthSpansSeveralBlocks) {
  expect_matches_reference(contraction("linear", {7, 601}, {37, 601}, 37));
}

TEST(Linear, AFewRowsReadTheWeightsWhereTheyLie) {
  for (const char* layer :
       {"x = input f32[2, 2, 208]\nw = input f32[163, 208]\ny = linear(x, w, b)",
        "x = input f32[9, 205]\nt = input f32[205, 163]\nw = permute(t, axes=[1, 0])\ny = "
        "linear(x, w, b)"}) {
    const std::string text = concat("b = input f32[163]\n", layer, "\nz = mul(y, 0.1)\nreturn z");
    // Streaming ties with it on a layer this small.
    const Options options{.rewrites = {{"stream_weights", false}}};
    EXPECT_NE(compile(Graph::parse(text), options).explain().find("where they lie"),
              std::string::npos);
    expect_matches_reference(text, {}, options.rewrites);
  }
}

TEST(Linear, EveryRowCountAndPanelWidth) {
  for (Index rows = 1; rows <= 9; ++rows) {
    for (const Index features : {1, 7, 11, 17, 48, 64}) {
      expect_matches_reference(contraction("linear", {rows, 3}, {features, 3}, features));
    }
  }
}

TEST(Conv, PaddingWiderThanTheKernelLeavesOnlyBias) {
  expect_matches_reference(contraction("conv", {1, 3, 4, 5}, {5, 3, 2, 2}, 5, "padding=4"));
}

// Lines of one strip, of an odd number, with an overlapping last one, and too short for any.
TEST(Conv, FewChannelsAlongLinesOfEveryKind) {
  for (Index depth = 1; depth <= 4; ++depth) {
    for (const Index taps : {3, 4}) {
      for (const Index line : {7, 8, 15, 24, 29}) {
        expect_matches_reference(contraction("conv", {1, depth, 4, line + taps - 1},
                                             {11, depth, 2, taps}, 11, "padding=[0, 2]"),
                                 {}, {{"winograd", false}});
      }
    }
  }
}

// The addend is the result itself, so a row that two strips share must not be stored twice.
TEST(Conv, KnowingTheLinesChangesNoBit) {
  constexpr Index kDepth = 3;
  constexpr Index kLines = 3;
  Random random(1);
  const auto draw = [&](Index count) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(random.signed_unit());
    return values;
  };
  for (const Index line : {8, 15, 23}) {
    const Index pitch = (line + 2) * kDepth;
    std::vector<cpu::Row> rows(kLines * line);
    for (Index i = 0; i < length(rows); ++i)
      rows[i] = {i / line * pitch + i % line * kDepth, i * cpu::kCell};
    const std::vector<cpu::TapRun> runs = {{0, 0, 3}, {pitch, 3 * kDepth * cpu::kCell, 3}};
    const std::vector<float> input = draw((kLines + 1) * pitch);
    const std::vector<float> weights = draw(6 * kDepth * cpu::kCell);
    const std::vector<float> bias = draw(cpu::kCell);
    const std::vector<float> addend = draw(kLines * line * cpu::kCell);
    for (const cpu::Kernels* kernels : all_kernels()) {
      const auto result = [&](Index told) {
        std::vector<float> out = addend;
        kernels->multiply({.input = input.data(),
                           .weights = weights.data(),
                           .bias = bias.data(),
                           .out = out.data(),
                           .rows = rows.data(),
                           .row_count = length(rows),
                           .runs = runs.data(),
                           .run_count = length(runs),
                           .depth = kDepth,
                           .addend = out.data(),
                           .clamp = {true, -1, 2},
                           .line = told});
        return out;
      };
      EXPECT_EQ(result(line), result(0)) << kernels->name << ", lines of " << line;
    }
  }
}

TEST(Conv, GroupsThatStraddleBlocks) {
  expect_matches_reference(contraction("conv", {2, 6, 9}, {63, 2, 3}, 63, "groups=3, padding=1"));
}

TEST(Conv, ChannelsThatEndInHalfACell) {
  for (const auto& [ins, outs, groups] :
       {std::array{3, 24, 1}, {8, 8, 1}, {13, 37, 1}, {24, 20, 1}, {24, 24, 3}, {20, 32, 4}}) {
    const std::string text =
        concat("x = input f32[2, ", ins, ", 9, 13]\nw = param f32[", outs, ", ", ins / groups,
               ", 3, 3]\nb = param f32[", outs,
               "]\ny = conv(x, w, b, stride=[2, 1], padding=1, groups=", groups, ")\nreturn y");
    const cpu::Schedule plan =
        plan_for(text, {.vector_width = 16, .panel_slabs = 4, .accumulators = 24});
    EXPECT_NE(cpu::describe(plan).find("two terms"), std::string::npos) << text;
    // The spare lane beside an odd term must meet neither the next input nor the next weight.
    expect_matches_reference(text,
                             [](Arrays& inputs) { inputs[0][140] = inputs[1][17] = INFINITY; });
  }
}

TEST(Conv, Depthwise) {
  expect_matches_reference(
      contraction("conv", {2, 37, 7, 9}, {37, 1, 3, 3}, 37, "groups=37, padding=1, stride=[2, 1]"));
}

TEST(Conv, NanStaysInItsGroup) {
  expect_matches_reference(contraction("conv", {1, 4, 6}, {12, 1, 2}, 12, "groups=4"),
                           [](Arrays& in) { in[0][8] = NAN; });
}

TEST(ConvTranspose, KernelSmallerThanStrideLeavesOnlyBias) {
  expect_matches_reference(
      contraction("conv_transpose", {2, 3, 5, 7}, {3, 4, 1, 2}, 4, "stride=3, output_padding=2"));
}

TEST(ConvTranspose, StrideAndDilationShareAFactor) {
  expect_matches_reference(contraction("conv_transpose", {1, 3, 6, 5}, {3, 17, 5, 4}, 17,
                                       "stride=[4, 6], dilation=[2, 4], padding=3"));
}

TEST(ConvTranspose, InfMeetsNoZeroTapAndNoZeroInput) {
  for (const int spoilt : {0, 1}) {
    expect_matches_reference(contraction("conv_transpose", {1, 2, 4, 5}, {2, 3, 3, 3}, 3,
                                         "stride=2, padding=1, output_padding=1"),
                             [&](Arrays& in) { in[spoilt][9] = INFINITY; });
  }
}

// Channels lie 2^30 + 1 floats apart in untouched address space, so offsets pass 2^32.
TEST(Conv, OffsetsPast32Bits) {
  constexpr Index kGap = (Index{1} << 30) + 1;
  constexpr Index kChannels = 5;
  constexpr Index kWidth = 8;
  constexpr std::size_t kBytes = 2 * kChannels * kGap * sizeof(float);
  void* space = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (space == MAP_FAILED) GTEST_SKIP() << "40 GiB of address space are not to be had";
  auto* const x = static_cast<float*>(space);
  float* const y = x + kChannels * kGap;
  std::vector<float> reverse(kChannels * kChannels);
  for (Index c = 0; c < kChannels; ++c) {
    reverse[c * kChannels + kChannels - 1 - c] = 1;
    for (Index i = 0; i < kWidth; ++i) x[c * kGap + i] = static_cast<float>(c * kWidth + i);
  }
  const Shape shape = {1, kChannels, kWidth};
  compile(Graph::parse("x = input f32[1, 5, 8]\nw = param f32[5, 5, 1]\nc = conv(x, w)\ny = add(c, "
                       "x)\nreturn y"))
      .run({{x, shape, {0, kGap, 1}}, {reverse.data(), {kChannels, kChannels, 1}}},
           {{y, shape, {0, kGap, 1}}});
  for (Index c = 0; c < kChannels; ++c) {
    for (Index i = 0; i < kWidth; ++i) EXPECT_EQ(y[c * kGap + i], (kChannels - 1) * kWidth + 2 * i);
  }
  munmap(space, kBytes);
}

TEST(Dispatch, CapLimitsTheKernels) {
  EXPECT_STREQ(cpu::best_kernels("baseline").name, "baseline");
  EXPECT_EQ(&cpu::best_kernels(""), cpu::supported_kernels().back());
  EXPECT_EQ(&cpu::best_kernels("avx512"), cpu::supported_kernels().back());
  for (const cpu::Kernels* kernels : cpu::supported_kernels())
    EXPECT_EQ(&cpu::best_kernels(kernels->name), kernels);
  EXPECT_EQ(error_of([] { cpu::best_kernels("sse9"); }),
            "TAILFUSE_ISA is 'sse9' but must be one of baseline, neon, avx2, avx512");
#ifdef __aarch64__
  EXPECT_STREQ(cpu::best_kernels("").name, "neon");
#endif
}

}  // namespace
}  // namespace tailfuse::testing
