// One stack for each CUDA thread, switched by hand.
#pragma once

#include <array>
#include <string>

namespace tailfuse::emulator {

// A bug in the kernel, which ends its launch.
struct Fault {
  std::string message;
};

// From a fiber or from the scheduler.
[[noreturn]] void raise_fault(std::string message);

class Fiber {
 public:
  Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  // Forgets where it was. The next resume() calls `entry`, which must never return.
  void restart(void (*entry)());
  // Runs until the fiber suspends. Throws the Fault that it raises.
  void resume();
  static void suspend();

 private:
  void* stack_;
  void (*entry_)() = nullptr;
  std::array<void*, 8> context_{};
};

}  // namespace tailfuse::emulator
