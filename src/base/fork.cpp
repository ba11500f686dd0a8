#include "base/fork.h"

#include <pthread.h>

namespace tailfuse {
namespace {

std::atomic<int> forks_so_far{0};
std::mutex held_across_fork;

[[maybe_unused]] const int kForkHandlers =
    pthread_atfork([] { held_across_fork.lock(); }, [] { held_across_fork.unlock(); },
                   [] {
                     ++forks_so_far;
                     held_across_fork.unlock();
                   });

}  // namespace

int fork_depth() { return forks_so_far; }

bool finish_before_fork(void (*initialise)()) noexcept {
  return pthread_atfork(initialise, nullptr, nullptr) == 0;
}

std::mutex& fork_mutex() { return held_across_fork; }

}  // namespace tailfuse
