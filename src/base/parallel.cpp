#include "base/parallel.h"

#include <cstdlib>
#include <exception>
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

void sleep_during(int threads, const std::function<void()>& body) {
  if (threads <= 1) return body();
  std::atomic<bool> is_done = false;
  std::exception_ptr error;
  run_team(threads, [&](int worker) {
    if (worker > 0) return is_done.wait(false);
    try {
      body();
    } catch (...) {
      error = std::current_exception();
    }
    is_done = true;
    is_done.notify_all();
  });
  if (error) std::rethrow_exception(error);
}

void keep_threads_for(int threads, const std::function<void()>& body) {
  if (threads <= 1 || idle_crew.second == threads) return body();
  Crew crew(threads);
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
  const auto led = std::exchange(idle_crew, {});
  if (led.second == threads) {
    led.first->share(count, body);
    idle_crew = led;
    return led.first->loop().rethrow_any_error();
  }
  SharedLoop loop(threads);
  loop.start(count, body);
  run_team(threads, [&](int worker) { loop.work(worker); });
  idle_crew = led;
  loop.rethrow_any_error();
}

}  // namespace tailfuse
