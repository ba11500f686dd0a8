// Contexts, devices and their memory.
#pragma once

#include <memory>

#include "cuda/driver/driver.h"
#include "cuda/policy.h"

namespace tailfuse::cuda {

// The device that holds `data`, or -1 for memory that CUDA does not know.
int device_of(const void* data);

// While it lives, a context of the device is current: the caller's if it has one there, or else the
// primary one, which the CUDA runtime and PyTorch use.
class Context {
 public:
  explicit Context(int ordinal);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  // Never that of another context of this process.
  unsigned long long id() const;
  Target target() const;
  std::string device_name() const;

  // From a pool that keeps what is freed. Allocation and release are ordered on `stream`.
  std::shared_ptr<void> allocate(Index bytes, Handle stream) const;
  // For use on any stream. Its release waits for the device.
  std::shared_ptr<void> allocate_lasting(Index bytes) const;

 private:
  int device_ = 0;
  Handle context_ = nullptr;
  bool pushed_ = false;
};

bool is_capturing(Handle stream);

// Both wait for the stream.
void download(void* to, const void* from, Index bytes, Handle stream);
void upload(void* to, const void* from, Index bytes, Handle stream);

// Waits for each device that has a pool, and returns its idle memory to the driver. Loads nothing
// if no pool was made.
void trim_pools();

}  // namespace tailfuse::cuda
