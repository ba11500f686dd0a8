#include "api/cuda_tooling.h"

#include "api/access.h"
#include "cuda/describe.h"
#include "cuda/jit/compiler.h"
#include "cuda/jit/embedded.h"
#include "cuda/rival.h"
#include "cuda/runner.h"

namespace tailfuse::tooling {
namespace {

cuda::Target target_of(const CudaDevice& device) {
  return {device.capability, device.multiprocessors, device.shared_bytes};
}

}  // namespace

Program compile(const Graph& graph, const Options& options, const CudaTuning& tuning) {
  return Access::compile(graph, options, tuning);
}

CudaDevice cuda_device(int ordinal) {
  const cuda::Context context(ordinal);
  const cuda::Target target = context.target();
  return {context.device_name(), target.capability, target.multiprocessors, target.shared_bytes};
}

std::string cuda_architecture(const CudaDevice& device) { return target_of(device).architecture(); }
std::string cuda_source_hash() { return std::string(cuda::source_hash()); }
std::string cuda_compiler() { return cuda::compiler_name(); }

void add_cuda_compiler_folders(const std::vector<std::string>& folders) {
  cuda::add_compiler_folders(folders);
}

std::string explain_cuda(const Program& program, const std::vector<Input>& inputs,
                         const std::vector<Output>& outputs, const CudaDevice& device) {
  const cuda::Runner& runner = Access::cuda_runner(program);
  const cuda::Target target = target_of(device);
  return cuda::describe(runner.rewritten(), runner.blueprint(inputs, outputs, target), target);
}

bool cudnn_should_win(const Graph& graph, const CudaDevice& device, bool tf32) {
  return cuda::cudnn_should_win(
      Access::ir(graph), target_of(device),
      {.convolution = tf32 ? cuda::Rounding::even : cuda::Rounding::none});
}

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

void run_cuda_probe(const std::string& source, const std::string& entry, int threads,
                    int shared_bytes, const std::vector<void*>& slots) {
  require(!slots.empty() && length(slots) <= cuda::kMostSlots, "a probe takes 1 to ",
          cuda::kMostSlots, " pointers, not ", slots.size());
  const cuda::Context context(cuda::device_of(slots[0]));
  // The comment keeps each entry's module apart from the others of the same source.
  const cuda::Module module{
      .source = concat(source, "\n// ", entry, "\n"),
      .launches = {{.entry = entry, .threads = threads, .shared_bytes = shared_bytes}}};
  cuda::Arguments arguments{};
  std::ranges::copy(slots, arguments.slots);
  cuda::LoadedModule::get(context, {&module})[0]->launch(0, module.launches[0], arguments, nullptr);
  cuda::driver().synchronize(nullptr);
}

}  // namespace tailfuse::tooling
