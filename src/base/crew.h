// Threads that stay together for many loops. Handing them one takes a fraction of the time that
// OpenMP needs to start and end a region, and the leader never waits for a thread that came too
// late to take part.
#pragma once

#include <atomic>
#include <cstdint>

#include "base/shared_loop.h"

namespace tailfuse {

class Crew {
 public:
  explicit Crew(int threads) : loop_(threads) {}

  // The leader works on the loop, and so does each thread that comes by before it has finished.
  void share(Index count, const SharedLoop::Body& body);
  const SharedLoop& loop() const { return loop_; }
  void dismiss();

  // What the other threads do until they are dismissed.
  void serve(int worker);

 private:
  // Both are as wide as a futex.
  alignas(64) std::atomic<std::uint32_t> round_ = 0;
  std::atomic<std::uint32_t> entry_ = 0;  // Whether it is open, and twice the threads inside.
  SharedLoop loop_;
};

}  // namespace tailfuse
