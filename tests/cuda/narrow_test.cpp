// bfloat16 and float16. Each result must be what a value within float32's tolerance rounds to.
#include <cmath>

#include "api/access.h"
#include "cuda/gpu.h"
#include "cuda/narrow_graphs.h"

namespace tailfuse::testing {
namespace {

// Each type runs on one of the cores.
class Narrow : public Gpu, public ::testing::WithParamInterface<Dtype> {
 protected:
  Narrow() { use({GetParam() == Dtype::bfloat16 ? 90 : 80}); }

  std::string matches(const char* text, const std::function<void(Arrays&)>& edit = {}) {
    return expect_matches(in_type(text, GetParam()), edit);
  }
};

float value_of(Index bits, Dtype dtype) {
  const auto stored = static_cast<std::uint16_t>(bits);
  return float_at(&stored, 0, dtype);
}

// Through a generic kernel, and through a loader, the tensor cores and a tile's store. What is
// rounded lies halfway between each value and the next, or a float away from there.
TEST_P(Narrow, EveryValueIsKeptAndEveryTieGoesToTheEvenOne) {
  constexpr Index kValues = 1 << 16;
  const Dtype dtype = GetParam();
  const Graph graph = Graph::parse(in_type(R"(
    x = input T[1, 1, 65536]
    one = param T[1, 1, 1]
    between = input f32[1, 3, 65536]
    none = input T[1, 1, 65536]
    ones = param T[3, 1, 1]
    wide = cast(x, dtype=f32)
    same = conv(x, one)
    narrow = cast(between, dtype=T)
    zeros = conv(none, ones)
    wide_zeros = cast(zeros, dtype=f32)
    sum = add(wide_zeros, between)
    stored = cast(sum, dtype=T)
    return wide, same, narrow, stored)",
                                           dtype));
  Random random(1);
  Arrays inputs = random_inputs(Access::ir(graph), random);
  inputs[1].set(0, 1);
  for (Index i = 0; i < kValues; ++i) {
    const double value = value_of(i, dtype);
    const double next = value_of(i + 1, dtype);
    const auto tie = static_cast<float>(
        value + (std::isinf(next) ? value - value_of(i - 1, dtype) : next - value) / 2);
    inputs[0].set(i, value);
    inputs[2][i] = std::nextafter(tie, 0.0f);
    inputs[2][kValues + i] = tie;
    inputs[2][2 * kValues + i] = std::nextafter(tie, tie * INFINITY);
    inputs[3].set(i, 0);
  }
  const Arrays outputs = run_on_gpu(tooling::compile(graph, options, tuning), graph, inputs);
  const auto is_same = [](Exact x, Exact y) { return x == y || (std::isnan(x) && std::isnan(y)); };
  for (Index i = 0; i < 3 * kValues; ++i) {
    for (const int o : {0, 1})
      ASSERT_TRUE(is_same(outputs[o].get(i % kValues), value_of(i, dtype))) << o << " at " << i;
    for (const int o : {2, 3})
      ASSERT_TRUE(is_same(outputs[o].get(i), rounded_to(dtype, inputs[2][i]))) << o << " at " << i;
  }
}

TEST_P(Narrow, AConvolutionTakesOneProductAndNoConversion) {
  for (const Layout each : {Layout::row_major, Layout::channels_last}) {
    layout = each;
    const std::string plan = matches(kNarrowConvolution);
    EXPECT_TRUE(mentions(plan, "16 in one product")) << plan;
    EXPECT_FALSE(mentions(plan, "stage 2")) << plan;
  }
  EXPECT_EQ(controls().rare_paths[cuda::Rare::scaled], 0);
}

TEST_P(Narrow, RowsOfAnyPitchAreStored) {
  matches(kNarrowRaggedRows);
  EXPECT_TRUE(mentions(matches(kNarrowShortRows), "run on across rows"));
}

TEST_P(Narrow, ALinearLayerIsOneLaunchUnlessItsWeightsAreFrozen) {
  for (const char* text : {kNarrowLinear, kNarrowOddProduct}) {
    const std::string plan = matches(text);
    EXPECT_TRUE(mentions(plan, "16 in one product")) << plan;
    EXPECT_FALSE(mentions(plan, "pack_") || mentions(plan, "stage 2")) << plan;
  }
  options.freeze = true;
  matches(kNarrowLinear);
  EXPECT_EQ(launches("tailfuse_pack_weights"), 1);
}

// The results are float32, so they show any operand that is not rounded.
TEST_P(Narrow, CastsOfSourcesHappenAsTheyAreLoaded) {
  for (const char* text : {kAutocastConvolution, kAutocastLinear})
    EXPECT_FALSE(mentions(matches(text), "stage 2")) << text;
  options.freeze = true;
  const int before = launches("tailfuse_pack_weights");
  matches(kAutocastLinear);
  EXPECT_EQ(launches("tailfuse_pack_weights"), before + 1);
  layout = Layout::scattered;  // A view of such a cast may need it in memory.
  matches(kAutocastLinear);
}

TEST_P(Narrow, ContractionsOfFloat32ReadThemToo) {
  options.precision = GetParam() == Dtype::bfloat16 ? "tf32" : "fp32";
  const Graph graph = Graph::parse(in_type(kWidenedOperands, GetParam()));
  Random random(1);
  Arrays inputs = random_inputs(Access::ir(graph), random);
  // Under tf32 the input is then too large for float16 as it is.
  const float scale = GetParam() == Dtype::bfloat16 ? 0x1p30f : 1;
  for (int s = 0; s < length(inputs); ++s) {
    for (Index i = 0; i < inputs[s].size(); ++i)
      inputs[s].set(i, inputs[s].get(i) * (s == 0 ? scale : 1 / scale));
  }
  EXPECT_FALSE(mentions(expect_matches(graph, inputs), "stage 3"));
}

// The reference has the cast that the engine adds.
TEST_P(Narrow, WhatOnlyAContractionReadsIsStoredInItsType) {
  const auto text = [&](const char* between) {
    return in_type(concat("x = input T[5, 32]\nw = param T[8, 32]\nh = mul(x, x)\n", between,
                          "\ny = linear(operand, w)\nreturn y"),
                   GetParam());
  };
  const Graph graph = Graph::parse(text("operand = abs(h)"));
  const Graph spelled = Graph::parse(text("operand = cast(h, dtype=T)"));
  Random random(1);
  const Arrays inputs = random_inputs(Access::ir(graph), random);
  const Program program = tooling::compile(graph, options, tuning);
  expect_close(run_on_gpu(program, graph, inputs), reference_outputs(Access::ir(spelled), inputs));
  const plan::Plan plan = blueprint_of(program, graph, {}).variants[0].schedule.plan;
  EXPECT_EQ(plan.graph[plan.graph[plan.last_contraction].operands[0]].dtype, GetParam());
}

TEST_P(Narrow, AllOtherKernelsLoadAndStoreThem) {
  layout = GetParam() == Dtype::bfloat16 ? Layout::row_major : Layout::scattered;
  const std::string plan = matches(kNarrowOthers);
  EXPECT_TRUE(mentions(plan, "tailfuse_depthwise") && mentions(plan, "tailfuse_rows")) << plan;
}

// A scale that is positive moves past the pool, and the kernels of a guard test that it is.
TEST_P(Narrow, GuardsReadThem) {
  for (const float last : {0.5f, -0.5f}) {
    const std::string plan = matches(R"(
      x = input T[1, 8, 4, 16]
      w = param T[8, 8, 1, 1]
      s = param T[8, 1, 1]
      y = conv(x, w)
      scaled = mul(y, s)
      out = max_pool(scaled, window=[2, 2])
      return out)",
                                     [&](Arrays& inputs) {
                                       for (Index i = 0; i < 8; ++i)
                                         inputs[2].set(i, i < 7 ? 1.5f : last);
                                     });
    EXPECT_TRUE(mentions(plan, "tailfuse_guard")) << plan;
  }
}

// Only weights that are not finite need the sums again: they would meet the padding.
TEST_P(Narrow, InfAndNanLandWhereTheReferencePutsThem) {
  const char* const padded =
      "x = input T[2, 8, 6, 20]\nw = param T[9, 8, 3, 3]\ny = conv(x, w, padding=1)\nreturn y";
  for (const int spoilt : {0, 1}) {
    for (const char* text : {kNarrowOddProduct, padded}) {
      if (spoilt == 1 && text == padded) allow_recomputing();
      matches(text, [&](Arrays& inputs) {
        inputs[spoilt].set(7, INFINITY);
        inputs[spoilt].set(inputs[spoilt].size() - 30, NAN);
      });
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Types, Narrow, ::testing::Values(Dtype::bfloat16, Dtype::float16),
                         ::testing::PrintToStringParamName());

using Bfloat = Gpu;

TEST_F(Bfloat, ThePrecisionRoundsTheOperandsOfFloat32Contractions) {
  options.precision = "bf16";
  const std::string plan = expect_matches(R"(
    x = input f32[2, 16, 3, 20]
    w = param f32[8, 16, 1, 3]
    m = param f32[12, 20]
    y = conv(x, w)
    z = linear(x, m)
    return y, z)");
  EXPECT_FALSE(mentions(plan, "three") || mentions(plan, "stage 3")) << plan;
}

TEST_F(Bfloat, ASliceThatStartsOffItsSixteenBytesIsLoadedByElements) {
  expect_matches(R"(
    x = input bf16[5, 40]
    w = param bf16[8, 32]
    part = slice(x, start=[0, 4], shape=[5, 32])
    y = linear(part, w)
    return y)");
}

// Many of these products lie so near a tie that float32 and float64 round them differently.
TEST_F(Bfloat, TheFirstUseCheckAllowsEitherSideOfATieButNoTruncation) {
  const auto failure = [&](const char* ending) {
    const Graph graph = Graph::parse(
        concat("x = input bf16[200]\nabove = add(x, 1e-9)\ntie = mul(above, 1.5)\n", ending));
    Random random(1);
    const Arrays inputs = random_inputs(Access::ir(graph), random);
    return error_of([&] { run_on_gpu(tooling::compile(graph, options, tuning), graph, inputs); });
  };
  EXPECT_EQ(failure("return tie"), "no error");
  EXPECT_EQ(
      failure(
          "rounded = cast(tie, dtype=bf16)\ny = cast(rounded, dtype=f32)\nz = exp(y)\nreturn z"),
      "no error");
  forget_kernels();
  controls().edit = {"ptx::to_bfloat_pair(0, x)", "ptx::to_bits(x) & 0xFFFF0000"};
  EXPECT_TRUE(mentions(failure("return tie"), "first-use check"));
}

}  // namespace
}  // namespace tailfuse::testing
