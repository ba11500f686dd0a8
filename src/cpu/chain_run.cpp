#include "cpu/chain_run.h"

#include <chrono>
#include <numeric>

#include "base/parallel.h"

namespace tailfuse::cpu {

ChainRun::ChainRun(const Schedule& plan, const Chain& chain, CallResources& resources)
    : plan_(plan),
      chain_(chain),
      resources_(resources),
      table_(plan.graph, chain,
             std::span(plan.stages).subspan(chain.first, chain.last - chain.first + 1),
             {0, plan.stages[chain.last].tile_counts[kRowAxis]}),
      workers_(resources.threads()) {
  for (int w = 0; w < length(chain.windows); ++w) room_.push_back(table_.most_rows(w));
  for (Worker& worker : workers_) worker.windows.resize(chain.windows.size());
}

void ChainRun::run(std::span<StageRun* const> stages, bool timed) {
  using Clock = std::chrono::steady_clock;
  for (Worker& worker : workers_) {
    worker.next_task = -1;
    worker.seconds.assign(timed ? stages.size() : 0, 0);
  }
  const Index turns = table_.turns();
  stages.back()->open_reductions();
  parallel_for(plan_.stages[chain_.last].domain[0] * turns, resources_.threads(),
               [&](Index task, int worker) {
                 const Arena::Use use(resources_.arenas[worker]);
                 Worker& own = workers_[worker];
                 const Index sample = task / turns;
                 const Index turn = task % turns;
                 const bool follows_on = std::exchange(own.next_task, task + 1) == task && turn > 0;
                 move_windows(worker, sample, turn, follows_on);
                 for (int s = 0; s < length(stages); ++s) {
                   const auto start = timed ? Clock::now() : Clock::time_point{};
                   stages[s]->run_rows(worker, sample, table_.tiles(s, turn, follows_on));
                   if (timed)
                     own.seconds[s] += std::chrono::duration<double>(Clock::now() - start).count();
                 }
               });
  stages.back()->merge_reductions();
}

// The rows that are still needed move to a window's start only when it is full.
void ChainRun::move_windows(int worker, Index sample, Index turn, bool follows_on) {
  for (int w = 0; w < length(chain_.windows); ++w) {
    const Window& window = chain_.windows[w];
    const Timetable::Held& held = table_.held(w, turn);
    Rows& rows = workers_[worker].windows[w];
    if (!follows_on) {
      // A micro-kernel may read a cell past its input.
      rows.data = rows.scratch.reserve(room_[w] * window.pitch + kCell);
      rows.first = held.rows.begin;
    } else if (held.rows.end - rows.first > room_[w]) {
      const auto at = [&](Index row) { return rows.data + (row - rows.first) * window.pitch; };
      const Index end = table_.held(w, turn - 1).rows.end;
      if (held.kept < end) std::copy(at(held.kept), at(end), rows.data);
      rows.first = held.kept;
    }
    const Index per_sample = plan_.placements[window.values[0]].strides[0];
    resources_.windows[worker].data[w] =
        rows.data - rows.first * window.pitch - sample * per_sample;
  }
}

double ChainRun::share(int stage) const {
  double own = 0;
  double all = 0;
  for (const Worker& worker : workers_) {
    own += worker.seconds[stage];
    all += std::reduce(worker.seconds.begin(), worker.seconds.end());
  }
  return all > 0 ? own / all : 0;
}

}  // namespace tailfuse::cpu
