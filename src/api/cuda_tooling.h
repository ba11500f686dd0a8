// What the Python package and the GPU checks need of the CUDA back end. Not installed.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cuda/policy.h"
#include "tailfuse/program.h"

namespace tailfuse::tooling {

// What the public options leave out.
struct CudaTuning {
  std::string core = "wgmma";  // The best one allowed: that, "mma" or "generic".
  int tile_rank = 0;           // Takes the cost model's n-th best tile.
  // If false, a failed first-use check throws, for a caller with a better fallback.
  bool falls_back = true;
};

Program compile(const Graph& graph, const Options& options, const CudaTuning& tuning);

struct CudaDevice : cuda::Target {
  std::string name = "H100 SXM";
};

CudaDevice cuda_device(int ordinal);
std::string cuda_source_hash();
std::string cuda_compiler();
void add_cuda_compiler_folders(const std::vector<std::string>& folders);

// Gives each tensor the type that the graph has for it, for a caller who has checked that.
void assume_types(const Program& program, std::vector<TypedInput>& inputs,
                  std::vector<TypedOutput>& outputs);

// Like Program::explain. It needs no GPU, and ignores the tensors' data.
std::string explain_cuda(const Program& program, const std::vector<TypedInput>& inputs,
                         const std::vector<TypedOutput>& outputs, const CudaDevice& device);

// A program with the shapes and strides of its tensors, for a caller who sees to it that they all
// lie on one GPU and do not overlap. Only its first run checks that.
class CudaCall {
 public:
  // The tensors' data is ignored.
  CudaCall(Program program, std::vector<TypedInput> inputs, std::vector<TypedOutput> outputs);

  // `tensors` are the inputs, then the outputs. A frozen program needs `weights`.
  void run(const std::vector<void*>& tensors, const CudaOptions& options,
           WeightCache* weights) const;
  std::string explain(const CudaDevice& device) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// Text beside the compiled kernels, in the user's cache.
std::optional<std::string> find_in_cuda_cache(const std::string& key);
void store_in_cuda_cache(const std::string& key, const std::string& text);

// While it is on, each launch is named on stderr and then waited for, so that the last name is that
// of a kernel which faults or hangs.
void trace_cuda_launches(bool on);

// Device memory, whose life and copies are ordered on one stream.
class CudaBuffer {
 public:
  CudaBuffer(int ordinal, std::int64_t bytes, void* stream);

  void* data() const { return memory_.get(); }
  // These wait for the stream.
  void write(const void* from, std::int64_t bytes) const;
  void read(void* to, std::int64_t bytes) const;
  void synchronize() const;

 private:
  void* checked(std::int64_t bytes) const;

  int ordinal_;
  std::int64_t bytes_;
  void* stream_;
  std::shared_ptr<void> memory_;
};

// `source` may include the kernels' headers. The first only compiles it, into the cache. The second
// runs one block of `entry`, with these pointers as its slots.
void compile_cuda_probes(const std::string& source, const CudaDevice& device);
void run_cuda_probe(const std::string& source, const std::string& entry, int threads,
                    int shared_bytes, const std::vector<void*>& slots);

}  // namespace tailfuse::tooling
