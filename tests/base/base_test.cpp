#include <gtest/gtest.h>

#include <atomic>

#include "base/parallel.h"
#include "base/pool.h"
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

}  // namespace
}  // namespace tailfuse::testing
