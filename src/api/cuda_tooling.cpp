#include "api/cuda_tooling.h"

#include "api/access.h"
#include "api/arguments.h"
#include "cuda/blueprint.h"
#include "cuda/jit/compiler.h"
#include "cuda/jit/embedded.h"
#include "cuda/runner.h"

namespace tailfuse::tooling {

CudaDevice cuda_device(int ordinal) {
  const cuda::Context context(ordinal);
  return {context.target(), context.device_name()};
}

std::string cuda_source_hash() { return std::string(cuda::source_hash()); }
std::string cuda_compiler() { return cuda::compiler_name(); }

void add_cuda_compiler_folders(const std::vector<std::string>& folders) {
  cuda::add_compiler_folders(folders);
}

void assume_types(const Program& program, std::vector<TypedInput>& inputs,
                  std::vector<TypedOutput>& outputs) {
  const ir::Graph& graph = Access::ir(program);
  const auto assume = [&](const char* role, const std::vector<Id>& ids, auto& tensors) {
    require_count(role, ids.size(), tensors.size());
    for (int i = 0; i < length(ids); ++i) tensors[i].dtype = graph[ids[i]].dtype;
  };
  assume("input", graph.sources(), inputs);
  assume("output", graph.outputs(), outputs);
}

std::string explain_cuda(const Program& program, const std::vector<TypedInput>& inputs,
                         const std::vector<TypedOutput>& outputs, const CudaDevice& device) {
  const cuda::Runner& runner = Access::cuda_runner(program);
  return cuda::describe(runner.rewritten(), runner.blueprint(inputs, outputs, device), device);
}

struct CudaCall::State {
  Program program;
  std::vector<TypedInput> inputs;
  std::vector<TypedOutput> outputs;
  std::once_flag once{};
  cuda::Route route{};
  std::atomic<bool> has_route = false;
};

CudaCall::CudaCall(Program program, std::vector<TypedInput> inputs,
                   std::vector<TypedOutput> outputs)
    : state_(new State{std::move(program), std::move(inputs), std::move(outputs)}) {}

void CudaCall::run(const std::vector<void*>& tensors, const CudaOptions& options,
                   WeightCache* weights) const {
  State& state = *state_;
  require(tensors.size() == state.inputs.size() + state.outputs.size(), "the call has ",
          state.inputs.size() + state.outputs.size(), " tensors but ", tensors.size(),
          " were given");
  cuda::WeightStore* const store = weights != nullptr ? &Access::cuda_store(*weights) : nullptr;
  if (state.has_route && state.route.follow(tensors, options, store)) return;

  std::vector<TypedInput> inputs = state.inputs;
  std::vector<TypedOutput> outputs = state.outputs;
  auto next = tensors.begin();
  for (TypedInput& input : inputs) input.data = *next++;
  for (TypedOutput& output : outputs) output.data = *next++;
  state.program.run_typed(inputs, outputs, {.weights = weights, .cuda = options});
  const auto is_empty = [](const TypedOutput& output) { return element_count(output.shape) == 0; };
  if (std::ranges::any_of(outputs, is_empty)) return;
  std::call_once(state.once, [&] {
    state.route = Access::cuda_runner(state.program).route(inputs, outputs);
    state.has_route = true;
  });
}

std::string CudaCall::explain(const CudaDevice& device) const {
  return explain_cuda(state_->program, state_->inputs, state_->outputs, device);
}

std::optional<std::string> find_in_cuda_cache(const std::string& key) {
  const std::optional<cuda::Binary> found = cuda::DiskCache::of_user().find(key);
  return found ? std::optional(found->log) : std::nullopt;
}

void store_in_cuda_cache(const std::string& key, const std::string& text) {
  cuda::DiskCache::of_user().store(key, {.cubin = "", .log = text});
}

void trace_cuda_launches(bool on) { cuda::LoadedModule::traces = on; }

CudaBuffer::CudaBuffer(int ordinal, std::int64_t bytes, void* stream)
    : ordinal_(ordinal),
      bytes_(bytes),
      stream_(stream),
      memory_(cuda::Context(ordinal).allocate(std::max<Index>(bytes, 1), stream)) {}

void* CudaBuffer::checked(std::int64_t bytes) const {
  require(bytes <= bytes_, bytes, " bytes do not fit a buffer of ", bytes_);
  return data();
}

void CudaBuffer::write(const void* from, std::int64_t bytes) const {
  const cuda::Context context(ordinal_);
  if (bytes != 0) cuda::upload(checked(bytes), from, bytes, stream_);
}

void CudaBuffer::read(void* to, std::int64_t bytes) const {
  const cuda::Context context(ordinal_);
  if (bytes != 0) cuda::download(to, checked(bytes), bytes, stream_);
}

void CudaBuffer::synchronize() const {
  const cuda::Context context(ordinal_);
  cuda::driver().synchronize(stream_);
}

void compile_cuda_probes(const std::string& source, const CudaDevice& device) {
  cuda::compile_module(source, device);
}

void run_cuda_probe(const std::string& source, const std::string& entry, int threads,
                    int shared_bytes, const std::vector<void*>& slots) {
  require(!slots.empty() && length(slots) <= cuda::kMostSlots, "a probe takes 1 to ",
          cuda::kMostSlots, " pointers, not ", slots.size());
  const cuda::Context context(cuda::device_of(slots[0]));
  const cuda::Module module{
      .source = source,
      .launches = {{.entry = entry, .threads = threads, .shared_bytes = shared_bytes}}};
  const cuda::LoadedModule loaded(module, cuda::compile_module(source, context.target()));
  cuda::Arguments arguments{};
  std::ranges::copy(slots, arguments.slots);
  loaded.launch(0, module.launches[0], arguments, nullptr);
  cuda::driver().synchronize(nullptr);
}

}  // namespace tailfuse::tooling
