// The stand-in driver's streams, graphs and memory.
#include <cstring>
#include <deque>
#include <optional>
#include <utility>

#include "cuda/emulator/driver_state.h"
#include "cuda/emulator/global_memory.h"

using tailfuse::emulator::Work;

struct CUstream_st {
  std::vector<Work> queue;
  std::optional<std::vector<Work>> capture;
};

struct CUgraph_st {
  std::vector<Work> work;
};

struct CUmemPoolHandle_st {
  int device = 0;
};

namespace tailfuse::emulator {
namespace {

std::deque<CUstream_st> streams(1);  // The first is the default one.
std::deque<CUgraph_st> graphs;
std::deque<CUmemPoolHandle_st> pools;

CUstream_st& state_of(CUstream stream) {
  return reinterpret_cast<std::uintptr_t>(stream) <= 1 ? streams[0] : *stream;
}

// NOLINTNEXTLINE(performance-no-int-to-ptr)
void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

// Unlike a GPU, it goes on after a fault, so that one process can test many.
CUresult drain(CUstream_st& stream) {
  if (stream.capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  CUresult first = CUDA_SUCCESS;
  for (const Work& work : std::exchange(stream.queue, {})) {
    const CUresult status = work();
    if (first == CUDA_SUCCESS) first = status;
  }
  return first;
}

CUresult allocate(CUdeviceptr* address, std::size_t bytes, int device) {
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  *address = reinterpret_cast<CUdeviceptr>(allocate_global(bytes, device));
  return *address != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult release(CUdeviceptr address) {
  return free_global(pointer(address)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult copy(void* to, const void* from, std::size_t bytes, CUdeviceptr on_device,
              CUstream stream) {
  if (owner_of(pointer(on_device), bytes) < 0) return CUDA_ERROR_INVALID_VALUE;
  return enqueue(stream, [=] {
    std::memcpy(to, from, bytes);
    return CUDA_SUCCESS;
  });
}

}  // namespace

CUresult enqueue(CUstream stream, Work work) {
  CUstream_st& state = state_of(stream);
  (state.capture ? *state.capture : state.queue).push_back(std::move(work));
  return CUDA_SUCCESS;
}

}  // namespace tailfuse::emulator

using namespace tailfuse::emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  return api("cuStreamCreate", Needs::nothing, [&] { *stream = &streams.emplace_back(); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return api("cuStreamSynchronize", Needs::context, [&] { return drain(state_of(stream)); });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return api("cuStreamIsCapturing", Needs::context, [&] {
    *status =
        state_of(stream).capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  return api("cuStreamBeginCapture", Needs::context, [&] { state_of(stream).capture.emplace(); });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return api("cuStreamEndCapture", Needs::context, [&] {
    *graph = &graphs.emplace_back(CUgraph_st{std::exchange(state_of(stream).capture, {}).value()});
  });
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long /*flags*/) {
  *executable = reinterpret_cast<CUgraphExec>(graph);
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return api("cuGraphLaunch", Needs::context, [&] {
    for (const Work& work : reinterpret_cast<CUgraph>(executable)->work) enqueue(stream, work);
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return api("cuPointerGetAttribute", Needs::nothing, [&] {
    const int device = owner_of(pointer(address), 1);
    if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL || device < 0)
      return CUDA_ERROR_INVALID_VALUE;
    *static_cast<int*>(value) = device;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  return api("cuMemAlloc", Needs::context, [&] {
    for (const CUstream_st& stream : streams) {
      if (stream.capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    }
    return allocate(address, bytes, current_context()->device);
  });
}

CUresult cuCtxSynchronize() {
  return api("cuCtxSynchronize", Needs::context, [] {
    for (CUstream_st& stream : streams) {
      if (const CUresult status = drain(stream); status != CUDA_SUCCESS) return status;
    }
    return CUDA_SUCCESS;
  });
}

// NVIDIA promises only that it may wait for the streams, so this one does not.
CUresult cuMemFree(CUdeviceptr address) {
  return api("cuMemFree", Needs::context, [&] { return release(address); });
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  return api("cuMemPoolCreate", Needs::nothing, [&] {
    if (properties->allocType != CU_MEM_ALLOCATION_TYPE_PINNED ||
        properties->handleTypes != CU_MEM_HANDLE_TYPE_NONE ||
        properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE)
      return CUDA_ERROR_INVALID_VALUE;
    *pool = &pools.emplace_back(CUmemPoolHandle_st{properties->location.id});
    return CUDA_SUCCESS;
  });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool /*pool*/, CUmemPool_attribute attribute,
                               void* /*value*/) {
  return attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// Its pools keep nothing, so there is only the call to count.
CUresult cuMemPoolTrimTo(CUmemoryPool /*pool*/, std::size_t /*bytes*/) {
  return api("cuMemPoolTrimTo", Needs::nothing, [] {});
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, std::size_t bytes, CUmemoryPool pool,
                                 CUstream /*stream*/) {
  return api("cuMemAllocFromPoolAsync", Needs::context,
             [&] { return allocate(address, bytes, pool->device); });
}

// Memory that is freed in a capture belongs to the graph from then on.
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return api("cuMemFreeAsync", Needs::context, [&] {
    if (!state_of(stream).capture) enqueue(stream, [address] { return release(address); });
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  return api("cuMemcpyDtoHAsync", Needs::context,
             [&] { return copy(to, pointer(from), bytes, from, stream); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, std::size_t bytes, CUstream stream) {
  return api("cuMemcpyHtoDAsync", Needs::context,
             [&] { return copy(pointer(to), from, bytes, to, stream); });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
