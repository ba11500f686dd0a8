// The ops and types of format 3. Each kernel costs a compilation, so each graph has many.
#include <cmath>

#include "api/access.h"
#include "cuda/gpu.h"
#include "cuda/typed_graphs.h"

namespace tailfuse::testing {
namespace {

class Typed : public Gpu {
 protected:
  Typed() { layout = Layout::scattered; }

  // Of the first call, which is checked.
  std::string failure_of(const std::string& text) {
    const Graph graph = Graph::parse(text);
    Random random(1);
    const Arrays inputs = random_inputs(Access::ir(graph), random);
    return error_of([&] { run_on_gpu(tooling::compile(graph, options, tuning), graph, inputs); });
  }
};

TEST_F(Typed, MapsAndCastsShareOneKernel) {
  const std::string plan = expect_matches(kTypedMaps, [](Arrays& arrays) {
    const std::vector<Index> edges = {std::numeric_limits<Index>::min(),
                                      std::numeric_limits<Index>::max(), (Index{1} << 53) + 1};
    for (int i = 0; i < length(edges); ++i) arrays[0].set(i, static_cast<Exact>(edges[i]));
    const std::vector<float> odd = {NAN, INFINITY, -3e9f, 300.5f, -0.0f};
    for (int i = 0; i < length(odd); ++i) arrays[2][i] = odd[i];
  });
  EXPECT_FALSE(mentions(plan, "stage 2") || mentions(plan, "waits")) << plan;
}

TEST_F(Typed, IndexOpsReadAndWriteAnyType) {
  EXPECT_TRUE(mentions(expect_matches(kIndexOps), "each call waits for its stream"));
}

TEST_F(Typed, LinesAreScannedAndReduced) {
  expect_matches(kLines, [](Arrays& arrays) {
    arrays[0][35] = arrays[0][66] = NAN;
    arrays[0][70 + 69] = arrays[0][70 + 37] = arrays[0][70 + 38] = 5;
    for (Index i = 140; i < 210; ++i) arrays[0][i] = -INFINITY;
  });
}

TEST_F(Typed, AttentionAndInterpolationRunAsGenericKernels) { expect_matches(kBlends); }

TEST_F(Typed, NewMapsAndMasksFuseIntoTailsAndRows) {
  layout = Layout::row_major;
  const std::string plan = expect_matches(kFusedMaps);
  EXPECT_TRUE(mentions(plan, ": wgmma") && mentions(plan, ": rows of 24")) << plan;
  EXPECT_FALSE(mentions(plan, "stage 3")) << plan;
}

TEST_F(Typed, AValueOfAnotherWidthDoesNotWaitInTheResult) {
  layout = Layout::row_major;
  expect_matches(R"(
    x = input i64[40, 9]
    a = add(x, 1)
    most = max(a, axes=1, keepdim=true)
    y = equal(a, most)
    return y)");
}

TEST_F(Typed, EmptyValuesLaunchNothing) {
  expect_matches(R"(
    x = input i32[3, 0]
    w = param f32[0, 4]
    f = cast(x, dtype=f32)
    y = matmul(f, w)
    return y, f)");
  EXPECT_EQ(launches("tailfuse_generic_cast"), 0);
}

// The plain quotient is one ulp short of some of these.
TEST_F(Typed, ADivisionBeforeAStepIsExact) {
  expect_matches(R"(
    x = input f32[200]
    q = div(x, 41)
    a = floor(q)
    b = trunc_divide(x, 41)
    return a, b)",
                 [](Arrays& arrays) {
                   for (Index i = 0; i < arrays[0].size(); ++i)
                     arrays[0][i] = static_cast<float>(41 * i);
                 });
}

// In float32 the tenths are whole again, and equal. In float64 they are neither.
TEST_F(Typed, TheFirstUseCheckAllowsEitherSideOfAStep) {
  EXPECT_EQ(failure_of(R"(
    unused = input f32[1]
    n = arange(shape=[200])
    x = cast(n, dtype=f32)
    tenth = div(x, 10)
    again = mul(tenth, 10)
    up = mul(x, 0.7)
    whole = ceil(up)
    count = cast(up, dtype=i32)
    same = equal(again, x)
    return whole, count, same)"),
            "no error");
}

TEST_F(Typed, TheFirstUseCheckFindsAWrongIntegerOrStep) {
  controls().edit = {"Whole(Bits(x) + Bits(y))", "Whole(Bits(x) + Bits(y)) ^ 1"};
  EXPECT_TRUE(mentions(failure_of("x = input i64[9]\ny = add(x, 9007199254740992)\nreturn y"),
                       "first-use check"));
  forget_kernels();
  controls().edit = {"nearest > x, nearest - 1.0f", "nearest > x, nearest"};
  EXPECT_TRUE(mentions(failure_of("x = input f32[99]\nt = tanh(x)\ny = floor(t)\nreturn y"),
                       "first-use check"));
}

class Rejections : public Gpu {
 protected:
  Rejections() {
    Random random(1);
    inputs = random_inputs(Access::ir(graph), random);
    outputs = blank_outputs(Access::ir(graph), random);
    tensors.emplace(inputs, outputs);
  }

  // With one element of one input changed.
  std::string error_with(int input, Index value) {
    const Exact good = inputs[input].get(2);
    inputs[input].set(2, static_cast<Exact>(value));
    std::string error = error_of([&] { enqueue(); });
    inputs[input].set(2, good);
    return error;
  }
  void enqueue() { program.run_typed(tensors->inputs, tensors->outputs, {.cuda = CudaOptions{}}); }

  const Graph graph = Graph::parse(R"(
    rows = input i64[4] ~ uniform(0, 5)
    columns = input i32[4] ~ uniform(-3, 3)
    by = input i64[4] ~ uniform(1, 9)
    table = input i64[5, 3]
    e = embedding(table, rows)
    q = floor_divide(100, by)
    y = index_put(table, q, rows, columns, axes=0)
    return e, y)");
  const Program program = compile(graph);
  Arrays inputs;
  Arrays outputs;
  std::optional<OnDevice> tensors;
};

TEST_F(Rejections, NameTheOpAndTheValueOnColdAndWarmCalls) {
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(error_with(0, -1),
              "e: embedding: index -1 is out of range for axis 0, which has 5 elements");
    EXPECT_EQ(error_with(0, Index{1} << 40),
              "e: embedding: index 1099511627776 is out of range for axis 0, which has 5 elements");
    EXPECT_EQ(error_with(1, 3),
              "y: index_put: index 3 is out of range for axis 1, which has 3 elements");
    EXPECT_EQ(error_with(2, 0), "q: floor_divide: 100 is divided by 0");
    enqueue();
    expect_close(outputs, reference_outputs(Access::ir(graph), inputs));
  }
  EXPECT_EQ(controls().fault, "");
}

TEST_F(Rejections, StopTheStreamOfACapturedGraph) {
  enqueue();
  CUgraph captured = nullptr;
  CUgraphExec executable = nullptr;
  cuStreamBeginCapture(nullptr, CU_STREAM_CAPTURE_MODE_GLOBAL);
  enqueue();
  cuStreamEndCapture(nullptr, &captured);
  cuGraphInstantiate(&executable, captured, 0);
  inputs[0].set(0, 4 - inputs[0].get(0));
  cuGraphLaunch(executable, nullptr);
  ASSERT_EQ(cuStreamSynchronize(nullptr), CUDA_SUCCESS);
  expect_close(outputs, reference_outputs(Access::ir(graph), inputs));
  inputs[0].set(0, 5);
  cuGraphLaunch(executable, nullptr);
  EXPECT_EQ(cuStreamSynchronize(nullptr), CUDA_ERROR_LAUNCH_FAILED);
  EXPECT_TRUE(mentions(controls().fault, "trapped")) << controls().fault;
}

}  // namespace
}  // namespace tailfuse::testing
