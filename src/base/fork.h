// A forked child has one thread. The locks of the others stay held in it, and their work half done.
#pragma once

#include <atomic>
#include <mutex>

namespace tailfuse {

// The forks between the process that loaded the library and this one.
int fork_depth();

// Has each fork call `initialise` first, so that no child finds a function's static half made.
// Returns true, to be called at namespace scope.
bool finish_before_fork(void (*initialise)()) noexcept;

// Held across each fork, so it is for short stretches only.
std::mutex& fork_mutex();

// A cache with locks of its own. If it was in use during a fork, the child starts with an empty one
// and never touches the old, even to free it. So a fork need not wait for any call.
template <class Cache>
class ForkSafe {
  struct Slot {
    Cache cache{};
    std::atomic<int> users = 0;
  };

 public:
  class Use {
   public:
    explicit Use(Slot& slot) : slot_(slot) { ++slot_.users; }
    Use(const Use& other) : Use(other.slot_) {}
    ~Use() { --slot_.users; }
    Use& operator=(const Use&) = delete;

    Cache* operator->() const { return &slot_.cache; }

   private:
    Slot& slot_;
  };

  ForkSafe() : slot_(new Slot) {}  // In the member's own line, GCC leaks it if the cache throws.
  ~ForkSafe() {
    if (slot_->users == 0) delete slot_;
  }
  ForkSafe(const ForkSafe&) = delete;
  ForkSafe& operator=(const ForkSafe&) = delete;

  // To be kept for as long as anything that the cache owns may be locked or changed.
  Use use() const {
    if (depth_ != fork_depth()) {
      const std::scoped_lock lock(fork_mutex());
      if (depth_ != fork_depth() && slot_->users > 0) slot_ = new Slot;
      depth_ = fork_depth();
    }
    return Use(*slot_);
  }

 private:
  mutable Slot* slot_;
  mutable std::atomic<int> depth_ = fork_depth();
};

}  // namespace tailfuse
