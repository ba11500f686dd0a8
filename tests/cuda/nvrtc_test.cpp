// The real compiler: every kind of kernel builds for sm_90a and sm_80, keeps all its values in
// registers, and leaves its wgmma asynchronous.
#include <fstream>

#include "cuda/gpu.h"
#include "cuda/jit/compiler.h"
#include "cuda/narrow_graphs.h"
#include "cuda/typed_graphs.h"

namespace tailfuse::testing {
namespace {

// Each op that the five lack, and the other ways through the templates.
constexpr const char* kOthers = R"(
  x = input f32[8, 320, 30, 30]
  w = param f32[96, 320, 3, 3]
  g = param f32[96, 1, 3, 3]
  y = conv(x, w, stride=2, padding=1)
  n = group_norm(y, groups=4)
  d = conv(n, g, groups=96)
  p = avg_pool(d, window=[3, 3], stride=1)
  a = adaptive_avg_pool(p, shape=[4, 4])
  e = elu(a, 1)
  s = softplus(e, 1, 20)
  l = log_softmax(s, axes=[0, 1, 2, 3])
  r = layer_norm(d)
  return l, r)";

// The graphs of 16 bits take the two types in turn.
std::vector<std::string> typed_texts() {
  std::vector<std::string> texts(kTypedGraphs.begin(), kTypedGraphs.end());
  for (const char* text : kNarrowGraphs)
    texts.push_back(in_type(text, texts.size() % 2 == 0 ? Dtype::bfloat16 : Dtype::float16));
  return texts;
}

class Nvrtc : public ::testing::TestWithParam<std::tuple<const char*, Mode, Dtype>> {
 protected:
  Nvrtc() { setenv("TAILFUSE_CACHE_DIR", cache_.path().c_str(), 1); }

 private:
  emulator::TemporaryFolder cache_;
};

TEST_P(Nvrtc, CompilesWithoutSpillsOrSerialisedWgmma) {
  const auto [name, mode, dtype] = GetParam();
  const bool is_problem = std::string(name) != "others";
  std::string text = is_problem ? problem_text(name) : kOthers;
  if (dtype != Dtype::float32) text = with_floats(text, dtype);
  const Graph graph = Graph::parse(text);
  const Program program = compile(
      graph, {.precision = mode.tf32 ? "tf32" : "fp32", .rounding = is_problem ? "even" : "away"});
  const tooling::CudaDevice device = device_for(mode);
  const cuda::Blueprint blueprint = blueprint_of(program, graph, device);
  for (const cuda::Module* module : blueprint.modules()) {
    const std::string log = cuda::compile_module(module->source, {device.capability}).log;
    EXPECT_FALSE(mentions(log, "warning") || mentions(log, "Performance Loss")) << log;
    for (const cuda::Launch& launch : module->launches) {
      const std::optional<cuda::KernelUse> use = cuda::kernel_use(log, launch.entry);
      ASSERT_TRUE(use) << launch.entry << log;
      EXPECT_GE(use->registers, std::max(launch.least_registers, 1)) << launch.entry;
      // To load more of the running sums at once, ptxas parks a few words around each flush.
      const bool flushes =
          launch.shared_bytes > 0 && module->slots[cuda::kRunningSums].scratch_bytes > 0;
      EXPECT_LE(use->stack_bytes, flushes ? 48 : 0) << launch.entry;
      EXPECT_FALSE(use->serialised) << launch.entry;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    Graphs, Nvrtc,
    ::testing::Combine(::testing::Values("3", "5", "13", "82", "94", "100", "others"),
                       ::testing::ValuesIn(kModes), ::testing::Values(Dtype::float32)));
INSTANTIATE_TEST_SUITE_P(Narrow, Nvrtc,
                         ::testing::Combine(::testing::Values("3", "82", "94", "100", "others"),
                                            ::testing::Values(Mode{90}, Mode{80}),
                                            ::testing::Values(Dtype::float16)));

// For huge arguments, sinf and cosf keep a table on the stack.
TEST_F(Nvrtc, CompilesTheKernelsOfEveryType) {
  for (const std::string& text : typed_texts()) {
    const Graph graph = Graph::parse(text);
    const cuda::Blueprint blueprint = blueprint_of(compile(graph), graph, device_for({}));
    for (const cuda::Module* module : blueprint.modules()) {
      const std::string log = cuda::compile_module(module->source, {}).log;
      EXPECT_FALSE(mentions(log, "warning") || mentions(log, "Performance Loss")) << log;
      for (const cuda::Launch& launch : module->launches) {
        const cuda::KernelUse use = cuda::kernel_use(log, launch.entry).value();
        EXPECT_GE(use.registers, launch.least_registers) << log;
        EXPECT_LE(use.stack_bytes, text == kFusedMaps ? 32 : 0) << log;
        EXPECT_FALSE(use.serialised) << log;
      }
    }
  }
}

using OldestCompiler = Nvrtc;

// Every kind of kernel, on both cores and in both precisions.
TEST_F(OldestCompiler, TakesAllKernels) {
  ASSERT_EQ(cuda::compiler_name(), "NVRTC 12.0");
  std::vector<std::string> texts = {problem_text("3"), problem_text("82"), problem_text("94"),
                                    problem_text("100"), kOthers};
  std::ranges::copy(typed_texts(), std::back_inserter(texts));
  for (const Mode mode : {Mode{90, true}, Mode{80, false}}) {
    for (const std::string& text : texts) {
      const Graph graph = Graph::parse(text);
      const Program program = compile(graph, {.precision = mode.tf32 ? "tf32" : "fp32"});
      const cuda::Blueprint blueprint = blueprint_of(program, graph, device_for(mode));
      for (const cuda::Module* module : blueprint.modules()) {
        const std::string log = cuda::compile_module(module->source, {mode.capability}).log;
        for (const cuda::Launch& launch : module->launches)
          EXPECT_GE(cuda::kernel_use(log, launch.entry).value().registers, launch.least_registers);
      }
    }
  }
}

TEST_F(Nvrtc, CompilesTheProbesOfTheGpuCheck) {
  const std::string probes =
      concat(std::ifstream(TAILFUSE_ROOT "/tests/cuda/gpu_tools/probes.cu").rdbuf());
  const auto log = [&](int capability) {
    return cuda::compile_module(
               concat("#define TAILFUSE_PROBE_WGMMA ", capability == 90, "\n", probes),
               {capability})
        .log;
  };
  EXPECT_TRUE(cuda::kernel_use(log(80), "mma"));
  EXPECT_EQ(cuda::kernel_use(log(90), "moved_registers").value().registers, cuda::kEntryRegisters);
}

// Otherwise the first test could pass by misreading the log.
TEST_F(Nvrtc, ReportsSpillsAndSerialisedWgmma) {
  const std::string log = cuda::compile_module(R"(
    #include "cuda/kernels/basics.h"
    namespace tailfuse::cuda {
    TAILFUSE_KERNEL(spills, 1024) {
      float held[100];
      TAILFUSE_UNROLL
      for (int i = 0; i < 100; ++i) held[i] = ptx::load_shared(4 * i);
      ptx::sync_block();
      TAILFUSE_UNROLL
      for (int i = 0; i < 100; ++i) ptx::store(slot(args, 0) + i, held[i]);
    }
    TAILFUSE_KERNEL(stalls, 128) {
      float sums[4] = {};
      ptx::wgmma_fence();
      ptx::wgmma<false>(sums, 0, 0);
      sums[0] *= ptx::load(slot(args, 0));
      ptx::wgmma<false>(sums, 0, 0);
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      ptx::store(slot(args, 0), sums[0] + sums[1] + sums[2] + sums[3]);
    }
    })",
                                               {})
                              .log;
  EXPECT_GT(cuda::kernel_use(log, "spills").value().stack_bytes, 0) << log;
  EXPECT_FALSE(cuda::kernel_use(log, "spills").value().serialised) << log;
  EXPECT_TRUE(cuda::kernel_use(log, "stalls").value().serialised) << log;
}

}  // namespace
}  // namespace tailfuse::testing
