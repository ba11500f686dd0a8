// What a CUDA plan depends on, beside the graph and its strides.
#pragma once

#include <string>
#include <vector>

#include "base/sizes.h"
#include "cuda/kernels/types.h"
#include "tailfuse/types.h"

namespace tailfuse::cuda {

// An H100 SXM unless a device says otherwise.
struct Target {
  int capability = 90;
  int multiprocessors = 132;
  int shared_bytes = 227 << 10;  // The most that one block may have.

  bool has_wgmma() const { return capability == 90; }
  std::string architecture() const { return concat("sm_", capability, has_wgmma() ? "a" : ""); }
};

// `what` says where the name comes from.
inline Core core_named(const std::string& name, const char* what) {
  require(name == "generic" || name == "mma" || name == "wgmma", what,
          " must be generic, mma or wgmma, not '", name, "'");
  return name == "generic" ? Core::generic : name == "mma" ? Core::mma : Core::wgmma;
}

struct Policy {
  Rounding rounding = Rounding::none;  // Of TF32, for the contractions whose precision is float32.
  Dtype least_precision = Dtype::float32;  // See rewrite::Target.
  Core core = Core::wgmma;                 // The best one allowed.
  int tile_rank = 0;                       // Takes the cost model's n-th best tile, counting round.
  bool freeze = false;
  bool falls_back = true;  // To the generic kernels, if a tensor-core kernel fails its check.
  std::vector<int> misaligned{};  // The call's tensors that do not start at a multiple of 16 bytes.
};

}  // namespace tailfuse::cuda
