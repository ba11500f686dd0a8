// The items of a loop, shared out among workers. Each starts on a stretch of its own, which is
// likely where it left the last loop's results in its cache. Then it takes over the far half of
// another's.
#pragma once

#include <array>
#include <atomic>
#include <exception>
#include <functional>
#include <memory_resource>
#include <utility>
#include <vector>

#include "base/interruption.h"
#include "base/sizes.h"

namespace tailfuse {

class SharedLoop {
 public:
  using Body = std::function<void(Index item, int worker)>;

  explicit SharedLoop(int threads) : stretches_(threads, &memory_) {}

  // It may start again once no worker is inside.
  void start(Index count, const Body& body);
  // Asks at once for the cache lines that `work` would wait for one after the other.
  void prefetch(int worker) const;
  void work(int worker) noexcept;
  void rethrow_any_error() const;

 private:
  // The batches that a worker has yet to start. Other workers only shorten it.
  class alignas(64) Stretch {
   public:
    void reset(Index begin, Index end);
    std::pair<Index, Index> take_some();
    void give_half_to(Stretch& idle);

   private:
    std::atomic<Index> ends_ = 0;
  };

  // All that changes from loop to loop fits one line.
  struct alignas(64) Job {
    const Body* body = nullptr;
    Interruption* interruption = nullptr;
    Index count = 0;
    Index each = 0;  // Items in a batch.
    Index sharers = 0;
    std::exception_ptr error{};
    std::atomic<bool> failed = false;
  };

  Job job_;
  alignas(Stretch) std::array<std::byte, 128 * sizeof(Stretch)> room_;
  std::pmr::monotonic_buffer_resource memory_{room_.data(), room_.size()};
  std::pmr::vector<Stretch> stretches_;
};

}  // namespace tailfuse
