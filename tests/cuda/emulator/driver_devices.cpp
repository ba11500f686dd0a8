// The stand-in driver's devices, contexts, modules and launches.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <deque>
#include <fstream>
#include <numeric>

#include "cuda/emulator/block.h"
#include "cuda/emulator/driver_state.h"
#include "cuda/emulator/fiber.h"
#include "cuda/emulator/image.h"

struct CUmod_st {
  void* library = nullptr;
  CUcontext context = nullptr;
};

struct CUfunc_st {
  std::string entry;
  CUcontext context = nullptr;
  void* kernel = nullptr;
  int most_threads = 0;
  int most_shared_bytes = 48 << 10;

  int registers() const {
    return std::min((1 << 16) / most_threads / 8 * 8,
                    tailfuse::emulator::controls().most_registers);
  }
};

namespace tailfuse::emulator {
namespace {

thread_local std::vector<CUcontext> context_stack;
std::deque<CUctx_st> contexts;
std::array<CUcontext, kDevices> primary_contexts{};
std::deque<CUmod_st> modules;
std::deque<CUfunc_st> functions;

CUcontext make_context(int device) {
  return &contexts.emplace_back(CUctx_st{device, contexts.size() + 1});
}

bool is_named_by(const char* variable, const std::string& entry) {
  const char* const named = std::getenv(variable);
  return named != nullptr && entry == named;
}

// These two variables stand for a kernel that hangs, and for one that leaves the context unusable.
CUresult run_grid(const std::string& entry, BlockLaunch launch) {
  while (is_named_by("TAILFUSE_EMULATOR_HANG", entry)) pause();
  if (is_named_by("TAILFUSE_EMULATOR_FAULT", entry)) {
    for (const char* call :
         {"cuLaunchKernel", "cuStreamSynchronize", "cuMemcpyDtoHAsync", "cuModuleLoadData"})
      controls().failures[call] = CUDA_ERROR_LAUNCH_FAILED;
    return CUDA_ERROR_LAUNCH_FAILED;
  }
  std::vector<int> blocks(launch.blocks);
  std::iota(blocks.begin(), blocks.end(), 0);
  if (const auto excerpt = controls().excerpts.find(entry); excerpt != controls().excerpts.end()) {
    launch.blocks = excerpt->second.blocks;
    blocks = excerpt->second.chosen;
  }
  if (launch.reversed) std::ranges::reverse(blocks);
  try {
    for (const int block : blocks) run_block(launch, block);
  } catch (const Fault& fault) {
    controls().fault = entry + ": " + fault.message;
    std::fprintf(stderr, "emulator: %s\n", controls().fault.c_str());
    return CUDA_ERROR_LAUNCH_FAILED;
  }
  return CUDA_SUCCESS;
}

}  // namespace

CUcontext current_context() { return context_stack.empty() ? nullptr : context_stack.back(); }

}  // namespace tailfuse::emulator

using namespace tailfuse::emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuInit(unsigned flags) {
  return api("cuInit", Needs::nothing,
             [&] { return flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; });
}

CUresult cuDriverGetVersion(int* version) {
  *version = 13000;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult status, const char** name) {
#define TAILFUSE_NAMED(error) \
  if (status == (error)) *name = #error
  *name = nullptr;
  TAILFUSE_NAMED(CUDA_ERROR_INVALID_VALUE);
  TAILFUSE_NAMED(CUDA_ERROR_OUT_OF_MEMORY);
  TAILFUSE_NAMED(CUDA_ERROR_INVALID_DEVICE);
  TAILFUSE_NAMED(CUDA_ERROR_INVALID_IMAGE);
  TAILFUSE_NAMED(CUDA_ERROR_INVALID_CONTEXT);
  TAILFUSE_NAMED(CUDA_ERROR_INVALID_HANDLE);
  TAILFUSE_NAMED(CUDA_ERROR_NO_BINARY_FOR_GPU);
  TAILFUSE_NAMED(CUDA_ERROR_NOT_FOUND);
  TAILFUSE_NAMED(CUDA_ERROR_LAUNCH_FAILED);
  TAILFUSE_NAMED(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  return *name != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < kDevices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice /*device*/) {
  std::snprintf(name, size, "tailfuse emulator");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  return api("cuDeviceGetAttribute", Needs::nothing, [&] {
    const std::map<CUdevice_attribute, int> known = {
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, controls().capability / 10},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, controls().capability % 10},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, controls().multiprocessors},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, controls().shared_bytes}};
    if (!known.contains(attribute)) return CUDA_ERROR_INVALID_VALUE;
    *value = known.at(attribute);
    return CUDA_SUCCESS;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return api("cuDevicePrimaryCtxRetain", Needs::nothing, [&] {
    CUcontext& primary = primary_contexts.at(device);
    *context = primary = primary != nullptr ? primary : make_context(device);
  });
}

CUcontext tailfuse_emulator_new_context(int device) {
  const std::scoped_lock lock(api_mutex);
  return make_context(device);
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current_context();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return api("cuCtxGetDevice", Needs::context, [&] { *device = current_context()->device; });
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  *id = context->id;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return api("cuCtxPushCurrent", Needs::nothing, [&] { context_stack.push_back(context); });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return api("cuCtxPopCurrent", Needs::context, [&] {
    *context = context_stack.back();
    context_stack.pop_back();
  });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return api("cuModuleLoadData", Needs::context, [&] {
    ImageHeader header;
    std::memcpy(&header, image, sizeof header);
    if (header.magic != ImageHeader::kMagic) return CUDA_ERROR_INVALID_IMAGE;
    if (static_cast<int>(header.capability) != controls().capability)
      return CUDA_ERROR_NO_BINARY_FOR_GPU;
    const TemporaryFolder folder;
    const std::string path = folder.path() / "kernels.so";
    std::ofstream(path, std::ios::binary)
        .write(static_cast<const char*>(image) + sizeof header,
               static_cast<std::streamsize>(header.library_bytes));
    void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) return CUDA_ERROR_INVALID_IMAGE;
    *module = &modules.emplace_back(CUmod_st{library, current_context()});
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return api("cuModuleGetFunction", Needs::context, [&] {
    void* const kernel = dlsym(module->library, name);
    if (kernel == nullptr) return CUDA_ERROR_NOT_FOUND;
    const void* const bound = dlsym(module->library, (std::string(name) + "_most_threads").c_str());
    *function = &functions.emplace_back(
        CUfunc_st{name, module->context, kernel, *static_cast<const int*>(bound)});
    return CUDA_SUCCESS;
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  *value = function->registers();
  return attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ||
      value > controls().shared_bytes)
    return CUDA_ERROR_INVALID_VALUE;
  function->most_shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  return api("cuLaunchKernel", Needs::context, [&] {
    if (function->context != current_context()) return CUDA_ERROR_INVALID_HANDLE;
    const BlockLaunch launch{
        .kernel = reinterpret_cast<decltype(BlockLaunch::kernel)>(function->kernel),
        .arguments = *static_cast<const tailfuse::cuda::Arguments*>(parameters[0]),
        .blocks = static_cast<int>(grid_x),
        .threads = static_cast<int>(block_x),
        .shared_bytes = static_cast<int>(shared_bytes),
        .registers = function->registers(),
        .has_wgmma = controls().capability == 90,
        .reversed = controls().reversed};
    if (launch.blocks <= 0 || launch.threads <= 0 || launch.threads > function->most_threads ||
        launch.shared_bytes > function->most_shared_bytes ||
        grid_y * grid_z * block_y * block_z != 1 || extra != nullptr) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    controls().launches.push_back({function->entry, stream, current_context()});
    return enqueue(stream, [function, launch] { return run_grid(function->entry, launch); });
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
