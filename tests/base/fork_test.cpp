#include "base/fork.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <latch>
#include <thread>

namespace tailfuse::testing {
namespace {

struct Counted {
  std::mutex mutex;
  int count = 0;
};

// -1 if the child hangs.
int count_in_a_child(const ForkSafe<Counted>& shared) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    const auto used = shared.use();
    const std::scoped_lock lock(used->mutex);
    _exit(used->count);
  }
  int status = 0;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

TEST(ForkSafe, AChildKeepsAnIdleCacheAndDropsOneInUse) {
  const ForkSafe<Counted> shared;
  shared.use()->count = 7;
  EXPECT_EQ(count_in_a_child(shared), 7);

  std::latch locked(1);
  std::latch forked(1);
  const std::jthread holder([&] {
    const auto used = shared.use();
    const std::scoped_lock lock(used->mutex);
    locked.count_down();
    forked.wait();
  });
  locked.wait();
  EXPECT_EQ(count_in_a_child(shared), 0);
  forked.count_down();
  EXPECT_EQ(shared.use()->count, 7);
}

}  // namespace
}  // namespace tailfuse::testing
