// The part of the CUDA driver's API that tailfuse uses, declared here so that no CUDA header is
// needed to build it. The tests hold these declarations against NVIDIA's cuda.h.
#pragma once

#include <array>
#include <cstddef>

namespace tailfuse::cuda {

using Handle = void*;  // A context, stream, module, function or memory pool.

inline constexpr int kErrorOutOfMemory = 2;
inline constexpr int kDeviceMultiprocessors = 16;
inline constexpr int kDeviceCapabilityMajor = 75;
inline constexpr int kDeviceCapabilityMinor = 76;
inline constexpr int kDeviceMostSharedBytes = 97;
inline constexpr int kPointerDeviceOrdinal = 9;
inline constexpr int kFunctionRegisters = 4;
inline constexpr int kFunctionMostDynamicSharedBytes = 8;
inline constexpr int kPoolReleaseThreshold = 4;

struct PoolProperties {
  int allocation_type = 1;  // Pinned.
  int handle_types = 0;
  int location_type = 1;  // A device.
  int device = 0;
  std::array<void*, 9> reserved{};
};

// Columns: our name, the symbol, its parameters. Each returns a status, of which 0 is success.
// clang-format off
#define TAILFUSE_DRIVER_CALLS(X)                                                                   \
  X(init,               cuInit,                   unsigned)                                        \
  X(version,            cuDriverGetVersion,       int*)                                            \
  X(error_name,         cuGetErrorName,           int, const char**)                               \
  X(get_device,         cuDeviceGet,              int*, int)                                       \
  X(device_attribute,   cuDeviceGetAttribute,     int*, int, int)                                  \
  X(device_name,        cuDeviceGetName,          char*, int, int)                                 \
  X(retain_primary,     cuDevicePrimaryCtxRetain, Handle*, int)                                    \
  X(current_context,    cuCtxGetCurrent,          Handle*)                                         \
  X(context_device,     cuCtxGetDevice,           int*)                                            \
  X(context_id,         cuCtxGetId,               Handle, unsigned long long*)                     \
  X(push_context,       cuCtxPushCurrent_v2,      Handle)                                          \
  X(pop_context,        cuCtxPopCurrent_v2,       Handle*)                                         \
  X(drain_context,      cuCtxSynchronize)                                                          \
  X(pointer_attribute,  cuPointerGetAttribute,    void*, int, const void*)                         \
  X(load_module,        cuModuleLoadData,         Handle*, const void*)                            \
  X(get_function,       cuModuleGetFunction,      Handle*, Handle, const char*)                    \
  X(function_attribute, cuFuncGetAttribute,       int*, int, Handle)                               \
  X(configure_function, cuFuncSetAttribute,       Handle, int, int)                                \
  X(launch,             cuLaunchKernel,           Handle, unsigned, unsigned, unsigned, unsigned,  \
                                                  unsigned, unsigned, unsigned, Handle, void**,    \
                                                  void**)                                          \
  X(is_capturing,       cuStreamIsCapturing,      Handle, int*)                                    \
  X(synchronize,        cuStreamSynchronize,      Handle)                                          \
  X(copy_to_host,       cuMemcpyDtoHAsync_v2,     void*, const void*, std::size_t, Handle)         \
  X(copy_to_device,     cuMemcpyHtoDAsync_v2,     void*, const void*, std::size_t, Handle)         \
  X(allocate,           cuMemAlloc_v2,            void**, std::size_t)                             \
  X(free,               cuMemFree_v2,             void*)                                           \
  X(create_pool,        cuMemPoolCreate,          Handle*, const PoolProperties*)                  \
  X(configure_pool,     cuMemPoolSetAttribute,    Handle, int, void*)                              \
  X(trim_pool,          cuMemPoolTrimTo,          Handle, std::size_t)                             \
  X(allocate_async,     cuMemAllocFromPoolAsync,  void**, std::size_t, Handle, Handle)             \
  X(free_async,         cuMemFreeAsync,           void*, Handle)
// clang-format on

[[noreturn]] void fail_in_driver(const char* symbol, int status);

template <class... Parameters>
struct DriverCall {
  void operator()(Parameters... parameters) const {
    if (const int status = unchecked(parameters...); status != 0) fail_in_driver(symbol, status);
  }

  const char* symbol = nullptr;
  int (*unchecked)(Parameters...) = nullptr;
};

struct Driver {
#define TAILFUSE_MEMBER(name, symbol, ...) DriverCall<__VA_ARGS__> name{#symbol};
  TAILFUSE_DRIVER_CALLS(TAILFUSE_MEMBER)
#undef TAILFUSE_MEMBER
};

// Loads and initialises the driver on first use, or throws.
const Driver& driver();

}  // namespace tailfuse::cuda
