#include "cuda/gpu.h"

#include <fstream>

#include "api/access.h"
#include "api/arguments.h"
#include "cuda/check.h"
#include "cuda/runner.h"

namespace tailfuse::testing {
namespace {

template <class View>
std::vector<View> without_data(const Graph& graph, const std::vector<Port>& ports) {
  std::vector<View> all;
  all.reserve(ports.size());
  for (const Port& port : ports)
    all.emplace_back(nullptr, graph.port_dtype(port), port.shape, dense_strides(port.shape));
  return all;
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
      without_data<TypedInput>(graph, graph.inputs()),
      without_data<TypedOutput>(graph, graph.outputs()),
      {device.capability, device.multiprocessors, device.shared_bytes});
}

OnDevice::OnDevice(const Arrays& input_arrays, Arrays& output_arrays)
    : inputs(views(input_arrays)), outputs(targets(output_arrays)) {
  for (const TypedInput& tensor : inputs) adopt(tensor);
  for (const TypedInput& tensor : views(output_arrays)) adopt(tensor);
}

void OnDevice::adopt(const TypedInput& tensor) {
  Index lowest = 0;
  Index span = 1;
  for (int axis = 0; axis < length(tensor.shape); ++axis) {
    const Index reach = std::max<Index>(tensor.shape[axis] - 1, 0) * tensor.strides[axis];
    lowest += std::min<Index>(reach, 0);
    span += std::abs(reach);
  }
  adopted_.push_back(advanced(const_cast<void*>(tensor.data), lowest, tensor.dtype));
  tailfuse_emulator_adopt(adopted_.back(), span * about(tensor.dtype).bytes);
}

OnDevice::~OnDevice() {
  for (void* begin : adopted_) cuMemFree(reinterpret_cast<CUdeviceptr>(begin));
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
  Random random(7);
  Arrays outputs = blank_outputs(Access::ir(graph), random, output_layout);
  const OnDevice tensors(inputs, outputs);
  const auto warn = [this](const std::string& message) {
    if (!may_go_unchecked || !mentions(message, "is unchecked")) ADD_FAILURE() << message;
  };
  program.run_typed(tensors.inputs, tensors.outputs, {.cuda = CudaOptions{.warn = warn}});
  require(cuStreamSynchronize(nullptr) == CUDA_SUCCESS, controls().fault);
  return outputs;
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
  return expect_matches(graph, inputs, reference_outputs(ir, rounded_inputs(ir, inputs, options)));
}

std::string Gpu::expect_matches(const Graph& graph, const Arrays& inputs,
                                const Expected& expected) {
  const Program program = tooling::compile(graph, options, tuning);
  std::vector<Arrays> results;
  std::string error = error_of([&] {
    for (const bool reversed : {false, true}) {
      controls().reversed = reversed;
      results.push_back(run_on_gpu(program, graph, inputs, layout));
    }
  });
  const auto out =
      results.empty() ? without_data<TypedOutput>(graph, graph.outputs()) : targets(results[0]);
  std::string plan = tooling::explain_cuda(program, views(inputs), out, tooling::cuda_device(0));

  SCOPED_TRACE(concat("\n", graph.text(), plan));
  EXPECT_EQ(error, "no error") << controls().fault;
  for (const Arrays& outputs : results) expect_close(outputs, expected);
  return plan;
}

Arrays rounded_inputs(const ir::Graph& graph, Arrays inputs, const Options& options) {
  for (ir::Id id = 0; id < graph.size(); ++id) {
    if (graph[id].kind() != ir::Kind::contraction) continue;
    const cuda::Policy policy = cuda_policy(options, {});
    ir::Node node = graph[id];
    node.precision = policy.least_precision;
    const cuda::Rounding rounding = cuda::rounding_of(graph, node, policy);
    if (rounding == cuda::Rounding::none) continue;
    for (const ir::Id operand : {graph[id].operands[0], graph[id].operands[1]}) {
      ir::Id root = graph.view_root(operand);
      if (graph[root].op == ir::Op::cast) root = graph[root].operands[0];
      if (has_16_bits(graph[root].dtype)) continue;  // TF32 holds those.
      const auto source = std::ranges::find(graph.sources(), root);
      Array& array = inputs.at(source - graph.sources().begin());
      for (Index i = 0; i < array.size(); ++i) array[i] = cuda::round_operand(array[i], rounding);
    }
  }
  return inputs;
}

}  // namespace tailfuse::testing
