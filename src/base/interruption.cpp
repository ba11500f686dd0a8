#include "base/interruption.h"

#include <algorithm>
#include <ctime>
#include <utility>

namespace tailfuse {
namespace {

constexpr std::chrono::nanoseconds kShortestPause = std::chrono::milliseconds(20);
constexpr std::chrono::nanoseconds kLongestPause = std::chrono::milliseconds(200);

thread_local Interruption* current_interruption = nullptr;

// Right to a few milliseconds, and several times as cheap as steady_clock.
std::chrono::nanoseconds coarse_time() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

}  // namespace

Interruption::Interruption(bool (*should_stop)())
    : should_stop_(should_stop), due_(coarse_time() + kShortestPause) {}

Interruption::Cover::Cover(Interruption* interruption)
    : outer_(std::exchange(current_interruption, interruption)) {}

Interruption::Cover::~Cover() { current_interruption = outer_; }

Interruption* Interruption::current() { return current_interruption; }

void Interruption::ask_if_due() {
  const std::chrono::nanoseconds asked = coarse_time();
  if (asked < due_) return;
  const Cover none(nullptr);  // What the question runs is no part of the work.
  stopped_ = should_stop_();
  // An answer may be slow, as when it waits for Python's lock, and is then asked for less often.
  const std::chrono::nanoseconds answered = coarse_time();
  due_ = answered + std::clamp(50 * (answered - asked), kShortestPause, kLongestPause);
}

void check_interruption() {
  Interruption* const interruption = current_interruption;
  if (interruption == nullptr) return;
  if (!interruption->stopped_ && interruption->owner_ == std::this_thread::get_id())
    interruption->ask_if_due();
  if (interruption->stopped_) throw Interrupted();
}

}  // namespace tailfuse
