// The host's side, against the stand-in driver: contexts, streams, memory, caches and errors.
#include <fstream>
#include <thread>

#include "api/access.h"
#include "cuda/driver/driver.h"
#include "cuda/emulator/global_memory.h"
#include "cuda/gpu.h"

namespace tailfuse::testing {
namespace {

namespace fs = std::filesystem;

// Our declarations against cuda.h: each parameter is of the same size, and passed the same way.
template <class... Ours, class... Theirs>
constexpr bool agrees(const cuda::DriverCall<Ours...>& /*ours*/,
                      CUresult (* /*theirs*/)(Theirs...)) {
  return ((sizeof(Ours) == sizeof(Theirs) && std::is_scalar_v<Theirs>) && ...);
}
#define TAILFUSE_AGREES(name, symbol, ...) static_assert(agrees(cuda::Driver{}.name, &(symbol)));
TAILFUSE_DRIVER_CALLS(TAILFUSE_AGREES)
static_assert(sizeof(cuda::PoolProperties) == sizeof(CUmemPoolProps));
static_assert(cuda::kErrorOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);

// These pack the weights once and the input on each call, and so need both kinds of memory.
const Options kPacking{.precision = "tf32", .freeze = true};

class Launch : public Gpu {
 protected:
  Launch() {
    Random random(1);
    inputs = random_inputs(Access::ir(graph), random);
    tensors.emplace(inputs, outputs);
    cuStreamCreate(&stream, 0);
  }

  void enqueue(const Program& program, CudaOptions cuda = {}) {
    cuda.stream = stream;
    program.run_typed(tensors->inputs, tensors->outputs, {.cuda = cuda});
  }
  std::string failure_of(const Program& program) {
    return error_of([&] { enqueue(program); });
  }
  void expect_result() {
    ASSERT_EQ(cuStreamSynchronize(stream), CUDA_SUCCESS) << controls().fault;
    expect_close(outputs, reference_outputs(Access::ir(graph), inputs));
  }
  void change(Array& array) {
    for (Index i = 0; i < array.size(); ++i) array[i] = -0.5f * array[i];
  }
  int calls(const char* function) { return controls().calls[function]; }

  const Graph graph = Graph::parse(R"(
    x = input f32[3, 16]
    w = param f32[8, 16]
    y = linear(x, w)
    z = relu(y)
    return z)");
  Arrays inputs;
  Arrays outputs = {Array({3, 8})};
  std::optional<OnDevice> tensors;
  CUstream stream = nullptr;
};

TEST_F(Launch, AWarmCallOnlyEnqueuesOnTheCallersStreamAndCanBeCaptured) {
  const Program program = compile(graph);
  cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
  EXPECT_TRUE(mentions(failure_of(program), "make one call before the capture"));
  CUgraph captured = nullptr;
  cuStreamEndCapture(stream, &captured);
  enqueue(program);
  expect_result();

  controls().calls.clear();
  cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
  enqueue(program);
  cuStreamEndCapture(stream, &captured);
  for (const char* slow :
       {"cuStreamSynchronize", "cuMemcpyDtoHAsync", "cuMemAlloc", "cuMemFree", "cuModuleLoadData"})
    EXPECT_EQ(calls(slow), 0) << slow;
  for (const emulator::LaunchRecord& launch : controls().launches) {
    EXPECT_EQ(launch.stream, stream);
    EXPECT_EQ(launch.context, context);
  }
  change(inputs[0]);
  CUgraphExec executable = nullptr;
  cuGraphInstantiate(&executable, captured, 0);
  cuGraphLaunch(executable, stream);
  expect_result();
}

TEST_F(Launch, AThreadWithoutAContextGetsThePrimaryOneForTheCall) {
  std::thread([&] {
    enqueue(compile(graph));
    CUcontext current = context;
    cuCtxGetCurrent(&current);
    EXPECT_EQ(current, nullptr);
  }).join();
  CUcontext primary = nullptr;
  cuDevicePrimaryCtxRetain(&primary, 0);
  EXPECT_EQ(controls().launches.back().context, primary);
  expect_result();
}

TEST_F(Launch, FrozenWeightsArePackedOnceAndAllMemoryComesBack) {
  cuCtxSynchronize();  // Earlier tests may have left releases in their streams.
  const std::size_t before = emulator::live_allocations();
  for (const bool freeze : {false, true}) {
    controls().launches.clear();
    const Program program = compile(graph, {.freeze = freeze});
    for (int call = 0; call < 3; ++call) {
      change(inputs[freeze ? 0 : 1]);
      enqueue(program);
      expect_result();
    }
    EXPECT_EQ(launches("tailfuse_pack_weights"), freeze ? 1 : 0);
  }
  EXPECT_EQ(emulator::live_allocations(), before);
  enqueue(compile(graph, kPacking));  // Its workspace is not free until the stream has run.
  empty_cache();
  EXPECT_EQ(emulator::live_allocations(), before);
  EXPECT_GT(calls("cuMemPoolTrimTo"), 0);
}

TEST_F(Launch, TheCallersAllocatorSuppliesAllMemory) {
  std::vector<tooling::CudaBuffer> stock;
  stock.reserve(2);
  for (int i = 0; i < 2; ++i) stock.emplace_back(0, 1 << 16, stream);
  controls().calls.clear();
  int taken = 0;
  const auto allocate = [&](std::size_t /*bytes*/) {
    return std::shared_ptr<void>(stock.at(taken++).data(), [](void*) {});
  };
  const Program program = compile(graph, kPacking);
  enqueue(program, {.allocate = allocate});
  ASSERT_EQ(cuStreamSynchronize(stream), CUDA_SUCCESS) << controls().fault;
  EXPECT_EQ(taken, 2);
  EXPECT_EQ(calls("cuMemAlloc") + calls("cuMemAllocFromPoolAsync"), 0);
  EXPECT_THROW(enqueue(program, {.allocate = [](std::size_t) { return nullptr; }}), OutOfMemory);
}

TEST_F(Launch, TensorsInTheWrongMemoryAreNamed) {
  const Program program = compile(graph);
  const Array on_host({8, 16});
  tensors->inputs[1] = on_host.input();
  EXPECT_EQ(failure_of(program), "input w is not in CUDA memory");
  const tooling::CudaBuffer elsewhere(1, 512, stream);
  tensors->inputs[1].data = elsewhere.data();
  EXPECT_EQ(failure_of(program), "input w is on GPU 1, but the tensors before it are on GPU 0");
}

TEST_F(Launch, EachFailureNamesItsCauseAndLeavesTheProgramUsable) {
  const Program program = compile(graph);
  controls().capability = 75;
  EXPECT_EQ(failure_of(program),
            "the GPU has compute capability 7.5, but tailfuse needs 8.0 or later");
  controls().capability = 90;
  const auto failure_with = [&](const char* function, int status) {
    controls().failures = {{function, status}};
    return failure_of(program);
  };
  EXPECT_TRUE(mentions(failure_with("nvrtcCompileProgram", 1), "the test asked for a failure"));
  EXPECT_EQ(failure_with("cuModuleLoadData", CUDA_ERROR_INVALID_IMAGE),
            "CUDA: cuModuleLoadData failed with CUDA_ERROR_INVALID_IMAGE; the kernel is from "
            "NVRTC 13.0, and the driver is for CUDA 13.0");
  EXPECT_EQ(failure_with("cuLaunchKernel", CUDA_ERROR_INVALID_VALUE),
            "CUDA: cuLaunchKernel failed with CUDA_ERROR_INVALID_VALUE");
  controls().failures = {{"cuMemAllocFromPoolAsync", CUDA_ERROR_OUT_OF_MEMORY}};
  EXPECT_TRUE(mentions(failure_of(compile(graph, kPacking)), "bytes are needed"));
  controls().failures.clear();
  enqueue(program);
  expect_result();
}

TEST_F(Launch, TooFewRegistersToTradeAreRefusedBeforeTheyHangTheGpu) {
  controls().most_registers = 128;
  const std::string text =
      "x = input f32[1, 8, 9]\nw = param f32[8, 8, 1]\ny = conv(x, w)\nreturn y";
  const Graph conv = Graph::parse(text);
  Random random(1);
  EXPECT_TRUE(mentions(
      error_of([&] { run_on_gpu(compile(conv), conv, random_inputs(Access::ir(conv), random)); }),
      "128 registers, but its warps trade 168"));
}

TEST_F(Launch, KernelsComeFromTheDiskCacheUnlessItsEntryIsDamaged) {
  const auto compilations_in_a_new_context = [&] {
    controls().calls.clear();
    cuCtxPopCurrent(&context);
    cuCtxPushCurrent(context = tailfuse_emulator_new_context(0));
    enqueue(tooling::compile(graph, {}, {.core = "generic"}));
    expect_result();
    return calls("nvrtcCompileProgram");
  };
  EXPECT_EQ(compilations_in_a_new_context(), 1);
  EXPECT_EQ(compilations_in_a_new_context(), 0);
  const std::vector<fs::path> entries(fs::directory_iterator(cache->path()), {});
  ASSERT_EQ(entries.size(), 1);
  std::fstream(entries[0], std::ios::in | std::ios::out).seekp(-900, std::ios::end) << "damage";
  EXPECT_EQ(compilations_in_a_new_context(), 1);
  EXPECT_EQ(compilations_in_a_new_context(), 0);
  fs::resize_file(entries[0], 20);
  EXPECT_EQ(compilations_in_a_new_context(), 1);
  controls().capability = 80;
  EXPECT_EQ(compilations_in_a_new_context(), 1);
  setenv("TAILFUSE_CACHE_DIR", (entries[0] / "below-a-file").c_str(), 1);
  EXPECT_EQ(compilations_in_a_new_context(), 1);
}

TEST_F(Launch, AWrongTensorCoreKernelIsReplacedWithAWarning) {
  controls().edit = {"sums, a.moved(a_low), b, adds);", "sums, a, b, adds);"};
  std::vector<std::string> warnings;
  const Program program = compile(graph);
  for (int call = 0; call < 2; ++call) {
    enqueue(program, {.warn = [&](const std::string& message) { warnings.push_back(message); }});
    expect_result();
  }
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_TRUE(mentions(warnings[0], "failed its first-use check")) << warnings[0];
  EXPECT_EQ(launches("tailfuse_linear"), 1);
}

TEST_F(Launch, AWrongKernelWithNothingToFallBackOnThrowsEveryTime) {
  controls().edit = {"return cuda::Max::combine(x.value, 0);", "return x;"};
  const Program program = compile(graph);
  for (int call = 0; call < 2; ++call)
    EXPECT_THROW(enqueue(program, {.warn = [](const std::string&) {}}), KernelMismatch);
}

// Three bfloat16 products miss the tolerance here, and that is no sign of a broken kernel.
TEST_F(Launch, CancellationIsNoFalseAlarm) {
  for (Index i = 0; i < inputs[0].size(); ++i) inputs[0][i] = 3000 + inputs[0][i];
  for (Index i = 0; i < inputs[1].size(); i += 2) inputs[1][i] = -inputs[1][i + 1];
  EXPECT_EQ(failure_of(tooling::compile(graph, {}, tuning)), "no error");
  const auto expected = reference_outputs(Access::ir(graph), inputs)[0];
  double worst = 0;
  for (int i = 0; i < length(expected); ++i)
    worst = std::max(worst, error_ratio(outputs[0][i], expected[i]));
  EXPECT_GT(worst, 1);
}

}  // namespace
}  // namespace tailfuse::testing
