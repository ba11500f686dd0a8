// Ends long work early, at points where an exception leaves nothing half done.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

namespace tailfuse {

struct Interrupted : std::exception {
  const char* what() const noexcept override { return "the call was interrupted"; }
};

// While it lives, it covers its thread and the workers of that thread's parallel loops.
class Interruption {
 public:
  // `should_stop` is asked on this thread alone, a few dozen times a second, and never in short
  // work.
  explicit Interruption(bool (*should_stop)());
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;

  // Puts the calling thread under an interruption, or under none, for as long as it lives.
  class Cover {
   public:
    explicit Cover(Interruption* interruption);
    ~Cover();
    Cover(const Cover&) = delete;
    Cover& operator=(const Cover&) = delete;

   private:
    Interruption* outer_;
  };

  static Interruption* current();

 private:
  friend void check_interruption();
  void ask_if_due();

  bool (*should_stop_)();
  std::thread::id owner_ = std::this_thread::get_id();
  std::chrono::nanoseconds due_;
  std::atomic<bool> stopped_ = false;
  Cover cover_{this};
};

// Throws Interrupted once the current interruption has been told to stop. It takes some 10 ns.
void check_interruption();

}  // namespace tailfuse
