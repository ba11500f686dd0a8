#include "base/container.h"

#include <gtest/gtest.h>

#include <map>

namespace tailfuse::testing {
namespace {

ContainerLimits limits_from(std::map<std::string, std::string> files) {
  return read_container_limits([&](const std::string& path) { return files[path]; });
}

TEST(Container, Version2TakesTheTightestAncestorAndRoundsUp) {
  const ContainerLimits limits = limits_from({
      {"/proc/self/cgroup", "0::/pod/job:1\n"},
      {"/proc/self/mountinfo",
       "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
       "30 22 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"},
      {"/sys/fs/cgroup/cpu.max", "max 100000\n"},
      {"/sys/fs/cgroup/pod/cpu.max", "250000 100000\n"},
      {"/sys/fs/cgroup/pod/memory.max", "max\n"},
      {"/sys/fs/cgroup/pod/job:1/cpu.max", "800000 100000\n"},
      {"/sys/fs/cgroup/pod/job:1/memory.max", "1073741824\n"},
  });
  EXPECT_EQ(limits.cpus, 3);
  EXPECT_EQ(limits.memory_bytes, 1 << 30);
}

TEST(Container, Version1FindsAGroupThatIsMountedAsTheRoot) {
  const ContainerLimits limits = limits_from({
      {"/proc/self/cgroup",
       "5:cpuset:/other\n4:cpu,cpuacct:/docker/ab\n3:memory:/docker/ab\n0::/\n"},
      {"/proc/self/mountinfo",
       "30 22 0:25 / /cg/cpuset ro - cgroup cgroup rw,cpuset\n"
       "31 22 0:26 /docker/a /cg/neighbour ro - cgroup cgroup rw,cpu,cpuacct\n"
       "32 22 0:26 /docker/ab /cg/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
       "33 22 0:27 /docker/ab /cg/memory ro - cgroup cgroup rw,memory\n"},
      {"/cg/cpu,cpuacct/cpu.cfs_quota_us", "50000\n"},
      {"/cg/cpu,cpuacct/cpu.cfs_period_us", "100000\n"},
      {"/cg/memory/memory.limit_in_bytes", "4096\n"},
  });
  EXPECT_EQ(limits.cpus, 1);
  EXPECT_EQ(limits.memory_bytes, 4096);
}

TEST(Container, NoQuotaOrNoCgroupsMeansNoLimit) {
  EXPECT_EQ(limits_from({}).cpus, ContainerLimits::kNone);
  EXPECT_EQ(limits_from({{"/proc/self/cgroup", "1:cpu:/\n"},
                         {"/proc/self/mountinfo", "31 22 0:26 / /cg rw - cgroup cgroup rw,cpu\n"},
                         {"/cg/cpu.cfs_quota_us", "-1\n"},
                         {"/cg/cpu.cfs_period_us", "100000\n"}})
                .cpus,
            ContainerLimits::kNone);
}

}  // namespace
}  // namespace tailfuse::testing
