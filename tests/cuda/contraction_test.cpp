#include <cmath>

#include "api/access.h"
#include "cuda/check.h"
#include "cuda/gpu.h"

namespace tailfuse::testing {
namespace {

using Contraction = Gpu;

std::string layer(const char* op, const Shape& x, const Shape& w, const char* attributes = "") {
  return concat("x = input f32", x, "\nw = param f32", w, "\ny = ", op, "(x, w", attributes,
                ")\nreturn y");
}

TEST_F(Contraction, StridedDilatedConvolutionSplitsItsInputByPhase) {
  const std::string plan = expect_matches(layer(
      "conv", {2, 11, 9, 41}, {70, 11, 2, 4}, ", stride=[2, 3], dilation=[3, 2], padding=[2, 5]"));
  EXPECT_TRUE(mentions(plan, "wgmma")) << plan;
}

TEST_F(Contraction, KernelSmallerThanStrideLeavesPhasesWithoutTaps) {
  use({80, false});
  EXPECT_TRUE(
      mentions(expect_matches(layer("conv_transpose", {2, 3, 5, 7}, {3, 5, 1, 2}, ", stride=3")),
               "mma.sync"));
}

TEST_F(Contraction, ChannelsLastNeedsNoPassOfItsOwn) {
  layout = Layout::channels_last;
  use({90, true});
  const std::string plan = expect_matches(layer("conv", {1, 20, 3, 4, 19}, {24, 20, 2, 3, 3}));
  EXPECT_FALSE(mentions(plan, "stage 2")) << plan;
}

TEST_F(Contraction, WeightsTooLargeToStayAreStreamedAndLongSumsFlushed) {
  controls().multiprocessors = 1;
  EXPECT_TRUE(mentions(expect_matches(layer("conv", {3, 270, 30}, {5, 270, 9})), "streamed"));
}

TEST_F(Contraction, TapsThatFillSharedMemoryTakeASingleStage) {
  for (const int capability : {80, 90}) {
    use({capability, true});
    controls().multiprocessors = 1;
    const std::string plan = expect_matches(layer("conv", {3, 20, 5, 6, 9}, {8, 20, 5, 5, 5}));
    EXPECT_TRUE(mentions(plan, "through 1 stage of")) << plan;
  }
}

// A tile is one chunk or several, and tickets are drawn as far ahead.
TEST_F(Contraction, BlocksOfALongKernelDrawTheirTiles) {
  for (const int capability : {80, 90}) {
    use({capability, true});
    controls().multiprocessors = 2;
    for (const std::string& text :
         {layer("conv", {101, 3, 130}, {64, 3, 1}), layer("conv", {49, 72, 130}, {128, 72, 1}),
          layer("conv_transpose", {49, 8, 1, 130}, {8, 64, 2, 1}, ", stride=[2, 1]")}) {
      const std::string plan = expect_matches(text);
      EXPECT_TRUE(mentions(plan, "clear_tickets")) << plan;
    }
  }
}

TEST_F(Contraction, LinearTilesGoDownBandsOfRows) {
  expect_matches(layer("linear", {19 * 128 - 5, 8}, {300, 8}));
}

TEST_F(Contraction, GroupsGetTheGenericKernel) {
  const std::string plan = expect_matches(
      layer("conv_transpose", {2, 6, 4, 5}, {6, 4, 3, 2}, ", groups=3, stride=2, padding=1"));
  EXPECT_TRUE(mentions(plan, "generic_conv_transpose")) << plan;
}

TEST_F(Contraction, LinearTakesPermutedRowsAndOddSizes) {
  const std::string plan = expect_matches(R"(
    x = input f32[3, 37, 5, 9]
    w = param f32[45, 37]
    p = permute(x, axes=[0, 2, 3, 1])
    y = linear(p, w)
    return y)");
  EXPECT_TRUE(mentions(plan, "tailfuse_linear")) << plan;
}

TEST(Rounding, KeepsElevenBitsByEachRule) {
  using cuda::Rounding;
  const auto in_units = [](float units, Rounding rule) {
    return -1024 * (cuda::round_operand(-1 - units / 1024, rule) + 1);
  };
  for (const auto& [units, even, away, truncated] : {std::array{0.5f, 0.0f, 1.0f, 0.0f},
                                                     {1.5f, 2, 2, 1},
                                                     {2.25f, 2, 2, 2},
                                                     {1023.75f, 1024, 1024, 1023}}) {
    EXPECT_EQ(in_units(units, Rounding::none), units);
    EXPECT_EQ(in_units(units, Rounding::even), even);
    EXPECT_EQ(in_units(units, Rounding::away), away);
    EXPECT_EQ(in_units(units, Rounding::truncate), truncated);
  }
}

// Half of the operands lie exactly between two numbers of 11 bits.
TEST_F(Contraction, EachRoundingRuleTreatsTiesItsOwnWay) {
  use({90, true});
  for (const char* rule : {"even", "away", "truncate"}) {
    options.rounding = rule;
    expect_matches(layer("conv", {1, 8, 40}, {8, 8, 2}), [](Arrays& inputs) {
      for (Array& array : inputs) {
        for (Index i = 0; i < array.size(); i += 2)
          array[i] = std::copysign(1 + static_cast<float>(i % 1021 * 2 + 1) * 0x1p-11f, array[i]);
      }
    });
  }
}

// The weights are scaled against the input, so that the tolerance's absolute part forgives nothing.
TEST_F(Contraction, MagnitudesBeyondFloat16KeepTheirElevenBits) {
  use({90, true});
  for (const std::string& text :
       {layer("conv", {2, 8, 5, 20}, {16, 8, 3, 3}), layer("linear", {260, 40}, {24, 40})}) {
    for (const float scale : {1e-9f, 1e9f}) {
      expect_matches(text, [&](Arrays& inputs) {
        for (Index i = 0; i < inputs[0].size(); ++i) inputs[0][i] *= scale;
        for (Index i = 0; i < inputs[1].size(); ++i) inputs[1][i] /= scale;
      });
    }
  }
}

// Channels 16 to 47 are far smaller than the others, and their weights as much larger as float16
// allows, so each chunk counts. In the longer layer the loop over chunks stays rolled.
TEST_F(Contraction, ChunksOfDifferentScalesStayOnTheTensorCores) {
  for (const int capability : {80, 90}) {
    use({capability, true});
    for (const Index channels : {96, 640}) {
      controls().rare_paths.clear();
      expect_matches(layer("conv", {2, channels, 100}, {8, channels, 1}), [&](Arrays& inputs) {
        const auto is_small = [&](Index channel) { return channel % channels / 16 % 8 < 4; };
        for (Index i = 0; i < inputs[0].size(); ++i)
          inputs[0][i] *= is_small(i / 100) ? 1e-6f : 2e-3f;
        for (Index i = 0; i < inputs[1].size(); ++i) inputs[1][i] *= is_small(i) ? 1e6f : 5e2f;
      });
      EXPECT_GT(controls().rare_paths[cuda::Rare::scaled], 0);
    }
  }
}

TEST_F(Contraction, MagnitudesBeyondAnyScaleAreMultipliedPlainly) {
  use({90, true});
  allow_recomputing();
  for (const std::string& text :
       {layer("conv", {1, 8, 3, 20}, {16, 8, 3, 3}), layer("linear", {260, 16}, {8, 16})}) {
    controls().rare_paths.clear();
    expect_matches(text, [&](Arrays& inputs) {
      for (Index i = 0; i < inputs[0].size(); ++i) inputs[0][i] *= 1e-30f;
      for (Index i = 0; i < inputs[1].size(); ++i) inputs[1][i] *= 1e30f;
    });
    EXPECT_GT(controls().rare_paths[cuda::Rare::recomputed], 0);
  }
}

// PyTorch's is exact float32 under its TF32 flag too. The judge here rounds nothing.
TEST_F(Contraction, DepthwiseIsNeverRoundedAndHasItsOwnKernel) {
  for (const Layout each : {Layout::row_major, Layout::channels_last}) {
    use({90, true});
    const Graph graph = Graph::parse(
        layer("conv", {2, 5, 19, 12}, {10, 1, 3, 3}, ", groups=5, padding=1, stride=[1, 2]"));
    Random random(1);
    const Arrays inputs = random_inputs(Access::ir(graph), random, each);
    expect_close(run_on_gpu(compile(graph, options), graph, inputs, each),
                 reference_outputs(Access::ir(graph), inputs));
  }
  EXPECT_EQ(launches("tailfuse_depthwise"), 2);
}

TEST_F(Contraction, TilesRunOnAcrossShortRowsAndSamples) {
  use({90, true});
  for (const std::string& text :
       {layer("conv", {9, 16, 7, 7}, {20, 16, 3, 3}, ", padding=1"),
        layer("conv", {5, 8, 14, 14}, {8, 8, 3, 3}, ", padding=1, stride=2"),
        layer("conv_transpose", {7, 8, 3, 4, 6}, {8, 8, 3, 3, 3}, ", stride=2, padding=1")}) {
    const std::string plan = expect_matches(text);
    EXPECT_TRUE(mentions(plan, "run on across rows")) << plan;
  }
}

TEST_F(Contraction, TensorsThatStartOffTheirSixteenBytesGetTheirOwnKernels) {
  for (const std::string& text :
       {layer("conv", {1, 8, 2, 64}, {8, 8, 1, 1}), layer("linear", {8, 32}, {16, 32})}) {
    const Graph graph = Graph::parse(text);
    const Program program = tooling::compile(graph, options, tuning);
    Random random(1);
    const Arrays inputs = random_inputs(Access::ir(graph), random);
    const auto expected = reference_outputs(Access::ir(graph), inputs)[0];
    const Index size = length(expected);
    for (const int offset : {0, 1}) {
      std::vector<tooling::CudaBuffer> buffers;
      const auto allocate = [&](Index floats) {
        return static_cast<float*>(buffers.emplace_back(0, 4 * (floats + offset), nullptr).data()) +
               offset;
      };
      std::vector<Input> moved;
      for (const Array& array : inputs) {
        float* const data = allocate(array.size());
        for (Index i = 0; i < array.size(); ++i) data[i] = array[i];
        moved.push_back({data, array.input().shape});
      }
      float* const result = allocate(size);
      program.run(moved, {{result, graph.outputs()[0].shape}}, {.cuda = CudaOptions{}});
      ASSERT_EQ(cuStreamSynchronize(nullptr), CUDA_SUCCESS) << controls().fault;
      for (Index i = 0; i < size; ++i) ASSERT_LE(error_ratio(result[i], expected[i]), 1) << i;
    }
  }
}

TEST_F(Contraction, LinearPacksOnlyFrozenWeightsAndLargeRoundedOperands) {
  const auto packs = [&](Index rows) {
    const std::string plan = expect_matches(layer("linear", {rows, 100}, {40, 100}));
    return concat(mentions(plan, "pack_input") ? "x" : "",
                  mentions(plan, "pack_weights") ? "w" : "");
  };
  EXPECT_EQ(packs(300), "");
  use({90, true});
  EXPECT_EQ(packs(1), "");
  EXPECT_EQ(packs(300), "xw");
  use({90, false});
  options.freeze = true;
  EXPECT_EQ(packs(3), "w");
}

TEST_F(Contraction, InfAndNanLandWhereTheReferencePutsThem) {
  allow_recomputing();
  for (const Mode mode : {Mode{90, false}, Mode{80, true}}) {
    use(mode);
    for (const std::string& text :
         {layer("conv_transpose", {2, 5, 6, 20}, {5, 9, 3, 3}, ", stride=2, padding=1"),
          layer("linear", {270, 40}, {24, 40})}) {
      for (const int spoilt : {0, 1}) {
        expect_matches(text, [&](Arrays& inputs) {
          inputs[spoilt][7] = INFINITY;
          inputs[spoilt][inputs[spoilt].size() - 50] = NAN;
        });
      }
    }
  }
}

// Tensor cores round toward zero, so a long sum of positive products drifts low unless it is
// flushed. The bias takes the mean off, which leaves the drift in plain sight.
TEST_F(Contraction, LongSumsDoNotDrift) {
  const Graph graph = Graph::parse(R"(
    x = input f32[2, 16384]
    w = param f32[8, 16384]
    b = param f32[8]
    y = linear(x, w, b)
    return y)");
  Random random(1);
  Arrays inputs = random_inputs(Access::ir(graph), random);
  for (Index i = 0; i < inputs[0].size(); ++i) inputs[0][i] = 1 + inputs[0][i] / 8;
  for (Index i = 0; i < inputs[1].size(); ++i) inputs[1][i] = 0x1p-12f + inputs[1][i] / 256;
  for (Index i = 0; i < inputs[2].size(); ++i) inputs[2][i] = -4;
  expect_matches(graph, inputs);

  controls().edit = {"kPipe.chunks <= kPipe.chunks_per_flush", "true"};
  forget_kernels();
  const Arrays drifted = run_on_gpu(tooling::compile(graph, options, tuning), graph, inputs);
  EXPECT_GT(error_ratio(drifted[0][0], reference_outputs(Access::ir(graph), inputs)[0][0]), 1);
}

}  // namespace
}  // namespace tailfuse::testing
