#pragma once

#include <functional>

#include "base/sizes.h"

namespace tailfuse {

// Those in the affinity mask, or the container's quota if that is less.
int usable_cores();

// The threads that a request gets, which is one in a forked child. 0 asks for OMP_NUM_THREADS, or
// else for as many as the affinity mask and the container's quota allow.
int thread_count(int requested);

// Calls body(item, worker) once for each item in [0, count), in no fixed order. `worker` is below
// `threads`, and no two concurrent calls share one. The first exception is rethrown at the end.
// Fewer threads run it where there is no room for all. Before each item it checks for interruption.
void parallel_for(Index count, int threads, const std::function<void(Index, int)>& body);

// Runs `body` on this thread, and keeps the others ready for its loops that ask for `threads`.
void keep_threads_for(int threads, const std::function<void()>& body);

// Runs `body` on this thread while the others sleep. They would otherwise spin for milliseconds
// after a loop, on the cores that another library's threads need.
void sleep_during(int threads, const std::function<void()>& body);

// A std::function would allocate for a copy.
template <class Body>
void parallel_for(Index count, int threads, const Body& body) {
  const std::function<void(Index, int)> reference = std::cref(body);
  parallel_for(count, threads, reference);
}

}  // namespace tailfuse
