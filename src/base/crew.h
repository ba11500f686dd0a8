// Threads that stay together for many loops. Handing them one takes a fraction of the time that
// OpenMP needs to start and end a region, and the leader never waits for a thread that came too
// late to take part.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

namespace tailfuse {

class Crew {
 public:
  using Work = std::function<void(int worker)>;

  // The leader calls work(0), and each thread that comes by before that returns calls it too.
  // `work` must not throw.
  void share(const Work& work);
  void dismiss();

  // What the other threads do until they are dismissed.
  void serve(int worker);

 private:
  // Both are as wide as a futex.
  alignas(64) std::atomic<std::uint32_t> round_ = 0;
  std::atomic<std::uint32_t> entry_ = 0;  // Whether it is open, and twice the threads inside.
  const Work* work_ = nullptr;
};

}  // namespace tailfuse
