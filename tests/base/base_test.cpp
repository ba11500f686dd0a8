#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "base/interruption.h"
#include "base/parallel.h"
#include "base/pool.h"
#include "base/thread_room.h"
#include "support/harness.h"

namespace tailfuse::testing {
namespace {

TEST(Sizes, DivisionRoundsAsNamedForNegativeNumbers) {
  EXPECT_EQ(floor_div(-7, 2), -4);
  EXPECT_EQ(ceil_div(-7, 2), -3);
  EXPECT_EQ(ceil_div(7, 2), 4);
  EXPECT_EQ(floor_div(-6, 2), -3);
}

TEST(Sizes, ReshapeIsAViewOnlyAcrossEvenSpacing) {
  EXPECT_EQ(reshaped_strides({2, 3, 4}, {24, 8, 2}, {3, 8}), (Shape{16, 2}));
  EXPECT_EQ(reshaped_strides({2, 3, 4}, {12, 1, 3}, {2, 3, 2, 2}), (Shape{12, 1, 6, 3}));
  EXPECT_EQ(reshaped_strides({2, 3, 4}, {12, 1, 3}, {2, 12}), std::nullopt);
}

TEST(ParallelFor, VisitsEachItemOnce) {
  std::vector<std::atomic<int>> visits(1000);
  parallel_for(length(visits), 3,
               [&](Index item, int worker) { visits[item] += worker < 3 ? 1 : 2; });
  EXPECT_TRUE(std::ranges::all_of(visits, [](const auto& count) { return count == 1; }));
}

TEST(ParallelFor, RethrowsFromAnyThread) {
  EXPECT_EQ(error_of([] {
              parallel_for(100, 3, [](Index item, int) { require(item != 57, "item ", item); });
            }),
            "item 57");
}

TEST(KeptThreads, RunLoopAfterLoopAndPassOnErrors) {
  std::vector<int> visits(70000);  // Each loop must see all that the one before has written.
  const auto loops = [&] {
    for (int loop = 0; loop < 300; ++loop) {
      const Index count = loop == 0 ? length(visits) : 7;
      parallel_for(count, loop % 50 == 9 ? 2 : 3,
                   [&](Index item, int) { visits[(item + loop) % count] += 1; });
    }
    parallel_for(100, 3, [](Index item, int) { require(item != 57, "item ", item); });
  };
  EXPECT_EQ(error_of([&] { keep_threads_for(3, loops); }), "item 57");
  EXPECT_EQ(std::ranges::count(visits, 300), 7);
  EXPECT_EQ(std::ranges::count(visits, 1), length(visits) - 7);
}

TEST(Interruption, EndsEveryWorkerInsideItsItem) {
  for (const int threads : {1, 3}) {
    const Interruption interruption([] { return true; });
    const auto endless = [](Index, int) {
      for (;; std::this_thread::yield()) check_interruption();
    };
    EXPECT_THROW(parallel_for(100, threads, endless), Interrupted);
  }
  EXPECT_NO_THROW(check_interruption());
}

TEST(Interruption, AsksOnItsOwnThreadAndGoesOnIfRefused) {
  static thread_local int asked_here = 0;
  static std::atomic<int> asked = 0;
  const Interruption interruption([] {
    ++asked_here;
    ++asked;
    return false;
  });
  std::atomic<int> finished = 0;
  parallel_for(30, 3, [&](Index, int) {
    for (; asked < 2; std::this_thread::yield()) check_interruption();
    ++finished;
  });
  EXPECT_EQ(finished, 30);
  EXPECT_EQ(asked_here, asked);
}

TEST(ThreadRoom, ReadsStackSizesAsOpenMpDoes) {
  EXPECT_EQ(stack_bytes("512"), 512 << 10);
  EXPECT_EQ(stack_bytes(" 8 M "), 8 << 20);
  EXPECT_EQ(stack_bytes("1g"), 1 << 30);
  EXPECT_EQ(stack_bytes("65536B"), 65536);
  for (const char* bad : {"", "M", "8MB", "8x", "-1", "99999999999999G"})
    EXPECT_EQ(stack_bytes(bad), 0) << bad;
}

TEST(Pool, NeverHandsOutABufferInUse) {
  constexpr Index kFloats = 1 << 20;
  const std::size_t before = pool_usage().in_use;
  {
    const Buffer first = allocate(kFloats);
    const Buffer second = allocate(kFloats);
    EXPECT_NE(first.get(), second.get());
    EXPECT_EQ(pool_usage().in_use, before + 2 * kFloats * sizeof(float));
  }
  EXPECT_EQ(pool_usage().in_use, before);
  release_idle_buffers();
  EXPECT_EQ(pool_usage().idle, 0);
}

TEST(Pool, GivesAPlaceBackOnlyWhileAllOfItIsIdle) {
  constexpr Index kFloats = 1 << 19;
  release_idle_buffers();
  const float* const first = allocate(4 * kFloats).get();
  if (pool_usage().idle == 0) GTEST_SKIP() << "AddressSanitizer's build has no pool";
  {
    const Buffer third = allocate(kFloats, first + 2 * kFloats);
    EXPECT_EQ(third.get(), first + 2 * kFloats);
    EXPECT_EQ(allocate(kFloats, third.get()).get(), first + 3 * kFloats);
    EXPECT_EQ(allocate(2 * kFloats, first + kFloats).get(), first);
    EXPECT_EQ(allocate(kFloats, first + kFloats).get(), first + kFloats);
    EXPECT_EQ(pool_usage().idle, 3 * kFloats * sizeof(float));
  }
  EXPECT_EQ(allocate(4 * kFloats).get(), first);
}

}  // namespace
}  // namespace tailfuse::testing
