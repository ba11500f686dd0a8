#include "base/pool.h"

#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <mutex>
#include <vector>

#include "base/container.h"

namespace tailfuse {
namespace {

constexpr std::size_t kCacheLine = 64;
constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::size_t kSmallestPooled = kHugePage / 2;
constexpr std::size_t kMaxIdleBlocks = 64;

#ifdef __SANITIZE_ADDRESS__
constexpr bool kPooling = false;  // ASan sees overruns only in its own allocations.
#else
constexpr bool kPooling = true;
#endif

bool is_pooled(std::size_t bytes) { return kPooling && bytes >= kSmallestPooled; }

float* map_huge_pages(std::size_t bytes) {
  void* mapped =
      mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  // Only aligned ranges can become huge pages: trim both ends.
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(mapped) % kHugePage;
  char* data = static_cast<char*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(data + bytes, kHugePage - lead);
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return reinterpret_cast<float*>(data);
}

class Pool {
 public:
  static Pool& instance() {
    // Never destroyed: Python may free an array after static destructors have run.
    static Pool* const pool = new Pool;
    return *pool;
  }

  static int lock_across_forks() noexcept {
    return pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                          [] { instance().mutex_.unlock(); });
  }

  float* take(std::size_t bytes, const float* place) {
    const std::scoped_lock lock(mutex_);
    const auto attempt = [&] {
      return is_pooled(bytes) ? take_block(bytes)
                              : static_cast<float*>(std::aligned_alloc(kCacheLine, bytes));
    };
    float* data = is_pooled(bytes) ? take_at(bytes, place) : nullptr;
    if (data == nullptr) data = attempt();
    if (data == nullptr) {
      shrink_to(0);
      data = attempt();
    }
    if (data == nullptr) return nullptr;
    usage_.in_use += bytes;
    usage_.peak_in_use = std::max(usage_.peak_in_use, usage_.in_use);
    return data;
  }

  void give_back(float* data, std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    usage_.in_use -= bytes;
    if (!is_pooled(bytes)) {
      std::free(data);
    } else if (bytes > limit_) {
      munmap(data, bytes);
    } else {
      shrink_to(limit_ - bytes);
      idle_.push_back(with_idle_neighbours({reinterpret_cast<char*>(data), bytes}));
      usage_.idle += bytes;
    }
  }

  void release() {
    const std::scoped_lock lock(mutex_);
    shrink_to(0);
  }

  PoolUsage usage() {
    const std::scoped_lock lock(mutex_);
    const PoolUsage now = usage_;
    usage_.peak_in_use = usage_.in_use;
    return now;
  }

 private:
  struct Block {
    char* data;
    std::size_t bytes;

    char* end() const { return data + bytes; }
  };

  Pool() { idle_.reserve(kMaxIdleBlocks); }  // So that give_back() never allocates.

  // Returns null unless all that is idle.
  float* take_at(std::size_t bytes, const float* place) {
    const auto offset_in = [&](const Block& block) {
      return reinterpret_cast<std::uintptr_t>(place) - reinterpret_cast<std::uintptr_t>(block.data);
    };
    const auto found = std::ranges::find_if(idle_, [&](const Block& block) {
      return block.bytes >= bytes && offset_in(block) <= block.bytes - bytes &&
             offset_in(block) % kHugePage == 0;
    });
    if (found == idle_.end() || idle_.size() == kMaxIdleBlocks) return nullptr;
    const Block before = {found->data, offset_in(*found)};
    *found = {before.end() + bytes, found->bytes - before.bytes - bytes};
    idle_.insert(found, before);
    std::erase_if(idle_, [](const Block& block) { return block.bytes == 0; });
    usage_.idle -= bytes;
    return reinterpret_cast<float*>(before.end());
  }

  // From the front of the smallest block that is large enough, and of those the latest.
  float* take_block(std::size_t bytes) {
    auto best = idle_.end();
    for (auto block = idle_.begin(); block != idle_.end(); ++block) {
      if (block->bytes >= bytes && (best == idle_.end() || block->bytes <= best->bytes))
        best = block;
    }
    if (best == idle_.end()) {
      float* const data = map_huge_pages(bytes);
      if (data != nullptr) move_idle_pages({reinterpret_cast<char*>(data), bytes});
      shrink_to(limit_ - std::min(limit_, bytes));
      return data;
    }
    auto* const data = reinterpret_cast<float*>(best->data);
    *best = {best->data + bytes, best->bytes - bytes};
    if (best->bytes == 0) idle_.erase(best);
    usage_.idle -= bytes;
    return data;
  }

  // A new block can serve whatever the smaller ones did, so it takes their place. And as their
  // pages are warm, a buffer that grows a little from call to call pays only for what is new.
  void move_idle_pages(Block to) {
    while (to.bytes > 0 && !idle_.empty()) {
      Block& from = idle_.front();
      // One at a time, since no call can move parts of two mappings.
      if (mremap(from.data, kHugePage, kHugePage, MREMAP_MAYMOVE | MREMAP_FIXED, to.data) ==
          MAP_FAILED)
        munmap(from.data, kHugePage);
      for (Block* each : {&from, &to}) *each = {each->data + kHugePage, each->bytes - kHugePage};
      usage_.idle -= kHugePage;
      if (from.bytes == 0) idle_.erase(idle_.begin());
    }
  }

  // Takes them off the list.
  Block with_idle_neighbours(Block block) {
    std::erase_if(idle_, [&](const Block& other) {
      if (other.end() != block.data && block.end() != other.data) return false;
      block = {std::min(block.data, other.data), block.bytes + other.bytes};
      return true;
    });
    return block;
  }

  // Drops the oldest blocks first, and leaves room for one more.
  void shrink_to(std::size_t bytes) {
    while (usage_.idle > bytes || idle_.size() >= kMaxIdleBlocks) {
      munmap(idle_.front().data, idle_.front().bytes);
      usage_.idle -= idle_.front().bytes;
      idle_.erase(idle_.begin());
    }
  }

  std::mutex mutex_;
  std::vector<Block> idle_;
  PoolUsage usage_;
  std::size_t limit_ = std::min<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE),
                                             container_limits().memory_bytes) /
                       4;
};

// At load time, so that a fork also waits for a pool that another thread is still making.
[[maybe_unused]] const int kPoolForkHandlers = Pool::lock_across_forks();

}  // namespace

void ReturnToPool::operator()(float* data) const noexcept {
  Pool::instance().give_back(data, bytes);
}

Buffer allocate(Index floats, const float* place) {
  const auto needed = static_cast<std::size_t>(std::max<Index>(floats, 1)) * sizeof(float);
  const std::size_t unit = is_pooled(needed + kCacheLine) ? kHugePage : kCacheLine;
  const std::size_t bytes = (needed + unit - 1) / unit * unit;
  float* data = Pool::instance().take(bytes, place);
  if (data == nullptr) throw OutOfMemory(concat("out of memory: ", needed, " bytes are needed"));
  return {data, ReturnToPool{bytes, needed}};
}

Buffer borrow(Index floats) {
  constexpr Index kLeastBorrowed = 1 << 13;
  constexpr Index kLeastPooled = kSmallestPooled / sizeof(float);
  return allocate(kPooling && floats >= kLeastBorrowed ? std::max(floats, kLeastPooled) : floats);
}

void release_slack(const Buffer& buffer) {
  const auto [bytes, needed] = buffer.get_deleter();
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t kept = (needed + kCacheLine + page - 1) / page * page;
  if (is_pooled(bytes) && kept < bytes)
    madvise(reinterpret_cast<char*>(buffer.get()) + kept, bytes - kept, MADV_DONTNEED);
}

PoolUsage pool_usage() { return Pool::instance().usage(); }

void release_idle_buffers() {
  Pool::instance().release();
#ifdef __GLIBC__
  malloc_trim(0);  // Small buffers and old plans have gone back to the heap.
#endif
}

}  // namespace tailfuse
