#include "base/crew.h"

#include <strings.h>

#include <chrono>
#include <cstdlib>
#include <thread>

namespace tailfuse {
namespace {

constexpr std::uint32_t kDismissed = 1;  // In the round, which otherwise counts in twos.
constexpr std::uint32_t kOpen = 1;
constexpr std::uint32_t kOneInside = 2;

// The user has told OpenMP's idle threads to sleep at once.
bool is_passive() {
  static const bool kIsPassive = [] {
    const char* const policy = std::getenv("OMP_WAIT_POLICY");
    return policy != nullptr && strcasecmp(policy, "passive") == 0;
  }();
  return kIsPassive;
}

// Waking a thread takes tens of microseconds. So it spins at first, then offers its core to any
// other thread that could run, and sleeps only after that.
std::uint32_t await_change(const std::atomic<std::uint32_t>& word, std::uint32_t old) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds kSpinning{20};
  constexpr std::chrono::milliseconds kYielding{2};
  constexpr int kLooksPerReading = 16;
  const Clock::time_point start = Clock::now();
  for (Clock::duration waited{}; !is_passive() && waited < kYielding;
       waited = Clock::now() - start) {
    if (waited > kSpinning) std::this_thread::yield();
    for (int look = 0; look < kLooksPerReading; ++look) {
      if (const std::uint32_t now = word; now != old) return now;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
  }
  word.wait(old);
  return word;
}

}  // namespace

void Crew::share(Index count, const SharedLoop::Body& body) {
  loop_.start(count, body);
  entry_.store(kOpen, std::memory_order_release);
  round_ += 2;
  round_.notify_all();
  loop_.work(0);
  for (std::uint32_t inside = entry_ -= kOpen; inside != 0;) inside = await_change(entry_, inside);
}

void Crew::dismiss() {
  round_ |= kDismissed;
  round_.notify_all();
}

void Crew::serve(int worker) {
  for (std::uint32_t round = 0; ((round = await_change(round_, round)) & kDismissed) == 0;) {
    loop_.prefetch(worker);
    std::uint32_t entry = entry_;
    while ((entry & kOpen) != 0 && !entry_.compare_exchange_weak(entry, entry + kOneInside)) {
    }
    if ((entry & kOpen) == 0) continue;
    loop_.work(worker);
    if (entry_.fetch_sub(kOneInside) == kOneInside) entry_.notify_one();
  }
}

}  // namespace tailfuse
