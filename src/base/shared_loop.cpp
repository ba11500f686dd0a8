#include "base/shared_loop.h"

namespace tailfuse {

static constexpr Index kMostBatches = 1 << 16;

static Index begin_of(Index ends) { return ends >> 32; }
static Index end_of(Index ends) { return ends & 0xFFFFFFFF; }

void SharedLoop::Stretch::reset(Index begin, Index end) {
  ends_.store(begin << 32 | end, std::memory_order_relaxed);
}

// An eighth, and so ever less towards the end. Nothing is left once that is empty.
std::pair<Index, Index> SharedLoop::Stretch::take_some() {
  for (Index ends = ends_; begin_of(ends) < end_of(ends);) {
    const Index count = std::max<Index>((end_of(ends) - begin_of(ends)) / 8, 1);
    if (ends_.compare_exchange_weak(ends, ends + (count << 32)))
      return {begin_of(ends), begin_of(ends) + count};
  }
  return {};
}

void SharedLoop::Stretch::give_half_to(Stretch& idle) {
  for (Index ends = ends_; begin_of(ends) < end_of(ends);) {
    const Index middle = (begin_of(ends) + end_of(ends)) / 2;
    if (ends_.compare_exchange_weak(ends, begin_of(ends) << 32 | middle))
      return idle.reset(middle, end_of(ends));
  }
}

void SharedLoop::start(Index count, const Body& body) {
  const Index each = ceil_div(count, kMostBatches);
  const Index batches = ceil_div(count, each);
  const Index sharers = std::min<Index>(length(stretches_), batches);
  job_.body = &body;
  job_.interruption = Interruption::current();
  job_.count = count;
  job_.each = each;
  job_.sharers = sharers;
  job_.failed.store(false, std::memory_order_relaxed);
  for (Index i = 0; i < sharers; ++i)
    stretches_[i].reset(ceil_div(batches * i, sharers), ceil_div(batches * (i + 1), sharers));
}

void SharedLoop::prefetch(int worker) const {
  __builtin_prefetch(&job_);
  __builtin_prefetch(&stretches_[worker], 1);
}

void SharedLoop::work(int worker) noexcept {
  const Index sharers = job_.sharers;
  if (worker >= sharers) return;
  const Interruption::Cover cover(job_.interruption);
  try {
    Stretch& own = stretches_[worker];
    for (Index other = 0; other < sharers && !job_.failed;) {
      if (const auto [begin, end] = own.take_some(); begin < end) {
        for (Index item = begin * job_.each; item < std::min(end * job_.each, job_.count); ++item) {
          check_interruption();
          (*job_.body)(item, worker);
        }
        other = 0;
      } else if (++other < sharers) {
        stretches_[(worker + other) % sharers].give_half_to(own);
      }
    }
  } catch (...) {
    if (!job_.failed.exchange(true)) job_.error = std::current_exception();
  }
}

void SharedLoop::rethrow_any_error() const {
  if (job_.failed) std::rethrow_exception(job_.error);
}

}  // namespace tailfuse
