// What the two halves of the stand-in for libcuda share. It is compiled against NVIDIA's cuda.h, so
// it takes the real constants and structs.
#pragma once

#include <cuda.h>

#include <functional>
#include <mutex>
#include <vector>

#include "cuda/emulator/controls.h"

struct CUctx_st {
  int device = 0;
  unsigned long long id = 0;
};

namespace tailfuse::emulator {

inline constexpr int kDevices = 2;

using Work = std::function<CUresult()>;

// The top of this thread's stack, or null.
CUcontext current_context();

// Work runs only when its stream is waited for, and streams are never ordered with each other.
CUresult enqueue(CUstream stream, Work work);

inline std::mutex api_mutex;

enum class Needs : unsigned char { nothing, context };

// Every entry point goes through here.
template <class Body>
CUresult api(const char* name, Needs needs, Body body) {
  const std::scoped_lock lock(api_mutex);
  ++controls().calls[name];
  if (const auto failure = controls().failures.find(name); failure != controls().failures.end())
    return static_cast<CUresult>(failure->second);
  if (needs == Needs::context && current_context() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  if constexpr (std::is_void_v<decltype(body())>) {
    body();
    return CUDA_SUCCESS;
  } else {
    return body();
  }
}

}  // namespace tailfuse::emulator
