#include "base/parallel.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <memory_resource>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/container.h"
#include "base/crew.h"
#include "base/fork.h"
#include "base/interruption.h"
#include "base/thread_room.h"

// OpenMP misleads ThreadSanitizer, so that build uses plain threads.
#if defined(_OPENMP) && !defined(TAILFUSE_PLAIN_THREADS)
#define TAILFUSE_OPENMP
#include <omp.h>
#endif

namespace tailfuse {
namespace {

constexpr int kMaxThreads = 1024;

constexpr Index kMostBatches = 1 << 16;  // Of a loop's items.

// The batches that a worker has yet to start. Other workers only shorten it.
class alignas(64) Stretch {
 public:
  void reset(Index begin, Index end) { ends_ = begin << 32 | end; }

  // An eighth, and so ever less towards the end. Nothing is left once that is empty.
  std::pair<Index, Index> take_some() {
    for (Index ends = ends_; begin_of(ends) < end_of(ends);) {
      const Index count = std::max<Index>((end_of(ends) - begin_of(ends)) / 8, 1);
      if (ends_.compare_exchange_weak(ends, ends + (count << 32)))
        return {begin_of(ends), begin_of(ends) + count};
    }
    return {};
  }

  void give_half_to(Stretch& idle) {
    for (Index ends = ends_; begin_of(ends) < end_of(ends);) {
      const Index middle = (begin_of(ends) + end_of(ends)) / 2;
      if (ends_.compare_exchange_weak(ends, begin_of(ends) << 32 | middle))
        return idle.reset(middle, end_of(ends));
    }
  }

 private:
  static Index begin_of(Index ends) { return ends >> 32; }
  static Index end_of(Index ends) { return ends & 0xFFFFFFFF; }

  std::atomic<Index> ends_ = 0;
};

// The crew that this thread leads, while that waits for work.
thread_local std::pair<Crew*, int> idle_crew{};

#ifdef TAILFUSE_OPENMP
int cores_in_mask() { return omp_get_num_procs(); }

// OpenMP's own default knows nothing of quotas, nor of an affinity mask set after it was loaded.
int default_threads() {
  static const bool kChosen = [] {
    const char* const chosen = std::getenv("OMP_NUM_THREADS");
    return chosen != nullptr && *chosen != '\0';
  }();
  if (kChosen) return omp_get_max_threads();
  return std::min(omp_get_max_threads(), usable_cores());
}

// Has OpenMP start a team's threads, or as many as there is room for, and returns the team's size.
int start_team(int threads) {
  thread_local int kept = 1;  // OpenMP keeps the threads of each caller's latest outermost team.
  if (omp_get_active_level() >= omp_get_max_active_levels()) return 1;
  if (omp_get_level() > 0) return 1 + room_for_threads(threads - 1);
  if (threads <= kept) return kept = threads;

  static std::mutex mutex;  // Two callers must not count on the same room. No child comes here.
  const std::scoped_lock lock(mutex);
  kept += room_for_threads(threads - kept);
#pragma omp parallel num_threads(kept)
  {
    // In a library that dlopen has loaded, the first use of thread-local storage allocates it, and
    // aborts if that fails. Throwing OutOfMemory would be such a use.
    const Interruption::Cover ours(Interruption::current());
    const std::exception_ptr the_runtimes = std::current_exception();
  }
  return kept;
}

// The team keeps its full size even for little work: libgomp ends the threads that a smaller team
// leaves out, and starts them again for the next.
void run_team(int threads, const std::function<void(int)>& work) {
  const int size = start_team(threads);
#pragma omp parallel num_threads(size)
  work(omp_get_thread_num());
}
#else
int cores_in_mask() { return static_cast<int>(std::thread::hardware_concurrency()); }
int default_threads() { return usable_cores(); }

void run_team(int threads, const std::function<void(int)>& work) {
  std::vector<std::jthread> team;
  const int size = 1 + room_for_threads(threads - 1);
  for (int worker = 1; worker < size; ++worker) team.emplace_back(work, worker);
  work(0);
}
#endif

}  // namespace

int usable_cores() {
  return static_cast<int>(std::clamp<Index>(cores_in_mask(), 1, container_limits().cpus));
}

int thread_count(int requested) {
  require(requested >= 0 && requested <= kMaxThreads, "threads must be between 0 and ", kMaxThreads,
          ", not ", requested);
  // A child inherits libgomp's record of its threads but not the threads, and would wait for ever.
  if (fork_depth() > 0) return 1;
  return requested > 0 ? requested : std::clamp(default_threads(), 1, kMaxThreads);
}

void keep_threads_for(int threads, const std::function<void()>& body) {
  if (threads <= 1) return body();
  Crew crew;
  std::exception_ptr error;
  const auto work = [&](int worker) {
    if (worker > 0) return crew.serve(worker);
    const auto outer = std::exchange(idle_crew, {&crew, threads});
    try {
      body();
    } catch (...) {
      error = std::current_exception();
    }
    idle_crew = outer;
    crew.dismiss();
  };
  run_team(threads, std::cref(work));
  if (error) std::rethrow_exception(error);
}

void parallel_for(Index count, int threads, const std::function<void(Index, int)>& body) {
  if (threads <= 1 || count <= 1) {
    for (Index item = 0; item < count; ++item) {
      check_interruption();
      body(item, 0);
    }
    return;
  }
  // Each worker starts on a stretch of its own, which is likely where it left the last loop's
  // results in its cache. Then it takes over the far half of another's.
  const Index each = ceil_div(count, kMostBatches);
  const Index batches = ceil_div(count, each);
  const Index sharers = std::min<Index>(threads, batches);
  alignas(Stretch) std::array<std::byte, 128 * sizeof(Stretch)> room;
  std::pmr::monotonic_buffer_resource memory(room.data(), room.size());
  std::pmr::vector<Stretch> stretches(sharers, &memory);
  for (Index i = 0; i < sharers; ++i)
    stretches[i].reset(ceil_div(batches * i, sharers), ceil_div(batches * (i + 1), sharers));
  std::atomic<bool> failed{false};
  std::exception_ptr error;
  Interruption* const interruption = Interruption::current();
  const auto work = [&](int worker) {
    if (worker >= sharers) return;
    const Interruption::Cover cover(interruption);
    try {
      Stretch& own = stretches[worker];
      for (Index other = 0; other < sharers && !failed;) {
        if (const auto [begin, end] = own.take_some(); begin < end) {
          for (Index item = begin * each; item < std::min(end * each, count); ++item) {
            check_interruption();
            body(item, worker);
          }
          other = 0;
        } else if (++other < sharers) {
          stretches[(worker + other) % sharers].give_half_to(own);
        }
      }
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  };
  const auto led = std::exchange(idle_crew, {});
  if (led.second == threads) {
    led.first->share(std::cref(work));
  } else {
    run_team(threads, std::cref(work));
  }
  idle_crew = led;
  if (error) std::rethrow_exception(error);
}

}  // namespace tailfuse
