#include "cuda/gpu.h"

#include <fstream>

#include "api/access.h"
#include "api/arguments.h"
#include "cuda/check.h"
#include "cuda/runner.h"

namespace tailfuse::testing {
namespace {

template <class View>
std::vector<View> without_data(const std::vector<Port>& ports) {
  std::vector<View> views;
  views.reserve(ports.size());
  for (const Port& port : ports) views.push_back({nullptr, port.shape, dense_strides(port.shape)});
  return views;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Mode& mode) {
  return out << "sm_" << mode.capability << (mode.tf32 ? "_tf32" : "_fp32");
}

tooling::CudaDevice device_for(const Mode& mode) {
  if (mode.capability == 90) return {};
  return {{.capability = 80, .multiprocessors = 108, .shared_bytes = 163 << 10}, "A100"};
}

std::string problem_text(const std::string& number) {
  return concat(
      std::ifstream(TAILFUSE_ROOT "/python/tailfuse/problems/" + number + ".tfg").rdbuf());
}

cuda::Blueprint blueprint_of(const Program& program, const Graph& graph,
                             const tooling::CudaDevice& device) {
  return Access::cuda_runner(program).blueprint(
      without_data<Input>(graph.inputs()), without_data<Output>(graph.outputs()),
      {device.capability, device.multiprocessors, device.shared_bytes});
}

OnDevice::OnDevice(const Arrays& input_arrays, Arrays& output_arrays) {
  for (const Array& array : input_arrays) adopt(inputs.emplace_back(array.input()));
  for (Array& array : output_arrays) {
    outputs.push_back(array.output());
    adopt(array.input());
  }
}

void OnDevice::adopt(const Input& tensor) {
  auto* begin = const_cast<float*>(tensor.data);
  Index floats = 1;
  for (int axis = 0; axis < length(tensor.shape); ++axis) {
    const Index reach = std::max<Index>(tensor.shape[axis] - 1, 0) * tensor.strides[axis];
    begin += std::min<Index>(reach, 0);
    floats += std::abs(reach);
  }
  tailfuse_emulator_adopt(adopted_.emplace_back(begin), floats * sizeof(float));
}

OnDevice::~OnDevice() {
  for (float* begin : adopted_) cuMemFree(reinterpret_cast<CUdeviceptr>(begin));
}

Gpu::Gpu() {
  setenv("TAILFUSE_CUDA_DRIVER", TAILFUSE_EMULATOR, 1);
  setenv("TAILFUSE_NVRTC", TAILFUSE_EMULATOR, 1);
  controls() = {.may_recompute = false};
  forget_kernels();
}

Gpu::~Gpu() {
  controls() = {};
  cuCtxPopCurrent(&context);
}

void Gpu::use(const Mode& mode) {
  controls().capability = mode.capability;
  controls().shared_bytes = device_for(mode).shared_bytes;
  options.precision = mode.tf32 ? "tf32" : "fp32";
  forget_kernels();
}

void Gpu::forget_kernels() {
  if (context != nullptr) cuCtxPopCurrent(&context);
  context = tailfuse_emulator_new_context(0);
  cuCtxPushCurrent(context);
  setenv("TAILFUSE_CACHE_DIR", cache.emplace().path().c_str(), 1);
}

Arrays Gpu::run_on_gpu(const Program& program, const Graph& graph, const Arrays& inputs,
                       Layout output_layout) {
  // random_inputs knows the layouts, so it makes the outputs too, as the sources of a graph.
  Graph mirror;
  for (const Port& port : graph.outputs())
    mirror.input(concat('o', mirror.inputs().size()), port.shape);
  Random random(7);
  Arrays outputs = random_inputs(Access::ir(mirror), random, output_layout);
  const OnDevice tensors(inputs, outputs);
  const auto warn = [this](const std::string& message) {
    if (!may_go_unchecked || !mentions(message, "is unchecked")) ADD_FAILURE() << message;
  };
  program.run(tensors.inputs, tensors.outputs, {.cuda = CudaOptions{.warn = warn}});
  require(cuStreamSynchronize(nullptr) == CUDA_SUCCESS, controls().fault);
  return outputs;
}

void Gpu::expect_close(const Arrays& got, const std::vector<std::vector<double>>& expected) {
  for (int o = 0; o < length(got); ++o) {
    ASSERT_TRUE(got[o].gaps_are_untouched()) << "output " << o;
    for (Index i = 0; i < got[o].size(); ++i) {
      if (error_ratio(got[o][i], expected[o][i]) <= 1) continue;
      FAIL() << "output " << o << " has " << got[o][i] << " for " << expected[o][i] << " at " << i;
    }
  }
}

std::string Gpu::expect_matches(const std::string& text, const std::function<void(Arrays&)>& edit) {
  const Graph graph = Graph::parse(text);
  Random random(1);
  Arrays inputs = random_inputs(Access::ir(graph), random, layout);
  if (edit) edit(inputs);
  return expect_matches(graph, inputs);
}

std::string Gpu::expect_matches(const Graph& graph, const Arrays& inputs) {
  const ir::Graph& ir = Access::ir(graph);
  const Program program = tooling::compile(graph, options, tuning);
  const auto expected = reference_outputs(ir, rounded_inputs(ir, inputs, options));
  std::vector<Arrays> results;
  std::string error = error_of([&] {
    for (const bool reversed : {false, true}) {
      controls().reversed = reversed;
      results.push_back(run_on_gpu(program, graph, inputs, layout));
    }
  });
  std::vector<Input> in;
  std::vector<Output> out = without_data<Output>(graph.outputs());
  for (const Array& array : inputs) in.push_back(array.input());
  for (int o = 0; !results.empty() && o < length(out); ++o) out[o] = results[0][o].output();
  std::string plan = tooling::explain_cuda(program, in, out, tooling::cuda_device(0));

  SCOPED_TRACE(concat("\n", graph.text(), plan));
  EXPECT_EQ(error, "no error") << controls().fault;
  for (const Arrays& outputs : results) expect_close(outputs, expected);
  return plan;
}

Arrays rounded_inputs(const ir::Graph& graph, Arrays inputs, const Options& options) {
  for (ir::Id id = 0; id < graph.size(); ++id) {
    if (graph[id].kind() != ir::Kind::contraction) continue;
    const cuda::Rounding rounding = cuda::rounding_of(graph, graph[id], cuda_policy(options, {}));
    if (rounding == cuda::Rounding::none) continue;
    for (const ir::Id operand : {graph[id].operands[0], graph[id].operands[1]}) {
      const auto source = std::ranges::find(graph.sources(), graph.view_root(operand));
      Array& array = inputs.at(source - graph.sources().begin());
      for (Index i = 0; i < array.size(); ++i) array[i] = cuda::round_operand(array[i], rounding);
    }
  }
  return inputs;
}

}  // namespace tailfuse::testing
