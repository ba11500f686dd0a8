#include "cuda/jit/disk_cache.h"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <thread>

namespace tailfuse::testing {
namespace {

class CacheFolder : public ::testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(folder.data()), nullptr); }
  void TearDown() override {
    chmod(folder.c_str(), 0700);
    std::filesystem::remove_all(folder);
  }

  std::vector<std::filesystem::path> files() const {
    return {std::filesystem::directory_iterator(folder), {}};
  }
  std::string cubin_for(const std::string& key) const {
    return cuda::DiskCache(folder).find(key).value_or(cuda::Binary{"none", ""}).cubin;
  }
  void store(const std::string& key, const std::string& cubin) const {
    cuda::DiskCache(folder).store(key, {cubin, "log"});
  }

  std::string folder = ::testing::TempDir() + "kernel cache XXXXXX";
};

TEST_F(CacheFolder, IsReadWhereItCannotBeWritten) {
  const mode_t mask = umask(022);
  store("old", "kept");
  umask(mask);
  ASSERT_EQ(chmod(folder.c_str(), 0555), 0);
  // Root may write anywhere, so it acts as another user, who must be able to read the entry too.
  constexpr uid_t kNobody = 65534;
  const uid_t user = geteuid();
  ASSERT_EQ(seteuid(user == 0 ? kNobody : user), 0);
  store("new", "lost");
  EXPECT_EQ(cubin_for("old"), "kept");
  EXPECT_EQ(cubin_for("new"), "none");
  ASSERT_EQ(seteuid(user), 0);
}

TEST_F(CacheFolder, ReadersSeeWholeEntriesWhileOthersWrite) {
  const std::string cubin(100'000, 'c');
  store("key", cubin);
  std::vector<std::jthread> users(4);
  for (std::jthread& user : users) {
    user = std::jthread([&] {
      for (int i = 0; i < 20; ++i) {
        store("key", cubin);
        EXPECT_TRUE(cubin_for("key") == cubin);
      }
    });
  }
  users.clear();
  EXPECT_EQ(files().size(), 1);
}

TEST_F(CacheFolder, AWriteThatRunsOutOfRoomLeavesTheOldEntry) {
  store("key", "small");
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit tight{.rlim_cur = 1000, .rlim_max = before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  store("key", std::string(2000, 'c'));
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  EXPECT_EQ(cubin_for("key"), "small");
  EXPECT_EQ(files().size(), 1);
}

TEST_F(CacheFolder, APipeInPlaceOfAnEntryIsAMiss) {
  store("key", "cubin");
  const std::filesystem::path entry = files().at(0);
  std::filesystem::remove(entry);
  ASSERT_EQ(mkfifo(entry.c_str(), 0600), 0);
  EXPECT_EQ(cubin_for("key"), "none");
}

}  // namespace
}  // namespace tailfuse::testing
