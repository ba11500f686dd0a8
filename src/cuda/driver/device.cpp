#include "cuda/driver/device.h"

#include <limits>
#include <map>
#include <mutex>

namespace tailfuse::cuda {
namespace {

// One handle for each device, made on first use and kept for good.
class PerDevice {
 public:
  template <class Make>
  Handle get(int device, Make make) {
    const std::scoped_lock lock(mutex_);
    if (!handles_.contains(device)) handles_.emplace(device, make());
    return handles_.at(device);
  }

  std::map<int, Handle> all() {
    const std::scoped_lock lock(mutex_);
    return handles_;
  }

 private:
  std::mutex mutex_;
  std::map<int, Handle> handles_;
};

PerDevice primary_contexts;
PerDevice pools;

Handle make_pool(int device) {
  Handle pool = nullptr;
  const PoolProperties properties{.device = device};
  driver().create_pool(&pool, &properties);
  auto keep = std::numeric_limits<std::uint64_t>::max();
  driver().configure_pool(pool, kPoolReleaseThreshold, &keep);
  return pool;
}

// Any thread may let go of a buffer, whatever its context. A failure there, as when the driver has
// shut down, leaves nothing to do.
template <class Free>
std::shared_ptr<void> owned(void* data, Handle context, Free free) {
  return {data, [context, free](void* held) {
            if (driver().push_context.unchecked(context) != 0) return;
            free(held);
            Handle popped = nullptr;
            driver().pop_context.unchecked(&popped);
          }};
}

void check_allocation(const char* symbol, int status, Index bytes) {
  if (status == kErrorOutOfMemory)
    throw OutOfMemory(concat("out of GPU memory: ", bytes, " bytes are needed"));
  if (status != 0) fail_in_driver(symbol, status);
}

}  // namespace

int device_of(const void* data) {
  int ordinal = -1;
  const int status = driver().pointer_attribute.unchecked(&ordinal, kPointerDeviceOrdinal, data);
  return status == 0 ? std::max(ordinal, -1) : -1;
}

Context::Context(int ordinal) {
  const Driver& calls = driver();
  calls.get_device(&device_, ordinal);
  calls.current_context(&context_);
  int current = -1;
  if (context_ != nullptr) calls.context_device(&current);
  if (current == device_) return;
  context_ = primary_contexts.get(device_, [&] {
    Handle primary = nullptr;
    calls.retain_primary(&primary, device_);
    return primary;
  });
  calls.push_context(context_);
  pushed_ = true;
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has loaded the driver.
Context::~Context() {
  if (pushed_) driver().pop_context.unchecked(&context_);
}

unsigned long long Context::id() const {
  unsigned long long id = 0;
  driver().context_id(context_, &id);
  return id;
}

Target Context::target() const {
  const auto attribute = [&](int which) {
    int value = 0;
    driver().device_attribute(&value, which, device_);
    return value;
  };
  return {.capability = 10 * attribute(kDeviceCapabilityMajor) + attribute(kDeviceCapabilityMinor),
          .multiprocessors = attribute(kDeviceMultiprocessors),
          .shared_bytes = attribute(kDeviceMostSharedBytes)};
}

std::string Context::device_name() const {
  std::array<char, 256> name{};
  driver().device_name(name.data(), length(name) - 1, device_);
  return name.data();
}

std::shared_ptr<void> Context::allocate(Index bytes, Handle stream) const {
  const auto& call = driver().allocate_async;
  Handle pool = pools.get(device_, [&] { return make_pool(device_); });
  void* data = nullptr;
  check_allocation(call.symbol, call.unchecked(&data, bytes, pool, stream), bytes);
  return owned(data, context_,
               [stream](void* held) { driver().free_async.unchecked(held, stream); });
}

std::shared_ptr<void> Context::allocate_lasting(Index bytes) const {
  const auto& call = driver().allocate;
  void* data = nullptr;
  check_allocation(call.symbol, call.unchecked(&data, bytes), bytes);
  return owned(data, context_, [](void* held) {
    driver().drain_context.unchecked();  // cuMemFree may wait for kernels, but need not.
    driver().free.unchecked(held);
  });
}

bool is_capturing(Handle stream) {
  int status = 0;
  driver().is_capturing(stream, &status);
  return status != 0;
}

void download(void* to, const void* from, Index bytes, Handle stream) {
  driver().copy_to_host(to, from, bytes, stream);
  driver().synchronize(stream);
}

void upload(void* to, const void* from, Index bytes, Handle stream) {
  driver().copy_to_device(to, from, bytes, stream);
  driver().synchronize(stream);
}

void trim_pools() {
  for (const auto& [device, pool] : pools.all()) {
    // Memory counts as idle only once the host has seen its release on the stream complete.
    const Context context(device);
    driver().drain_context();
    driver().trim_pool(pool, 0);
  }
}

}  // namespace tailfuse::cuda
