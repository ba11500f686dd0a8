#include "cpu/relay_run.h"

#include <chrono>
#include <numeric>

#include "base/parallel.h"

namespace tailfuse::cpu {

RelayRun::RelayRun(const Schedule& plan, const Relay& relay, CallResources& resources)
    : plan_(plan),
      relay_(relay),
      resources_(resources),
      table_(plan.graph, relay,
             std::span(plan.stages).subspan(relay.first, relay.last - relay.first + 1),
             {0, plan.stages[relay.last].tile_counts[kRowAxis]}),
      workers_(resources.threads()) {
  for (int t = 0; t < length(relay.trays); ++t) room_.push_back(table_.most_rows(t));
  for (Worker& worker : workers_) worker.trays.resize(relay.trays.size());
}

void RelayRun::run(std::span<StageRun* const> stages, bool timed) {
  using Clock = std::chrono::steady_clock;
  for (Worker& worker : workers_) {
    worker.next_task = -1;
    worker.seconds.assign(timed ? stages.size() : 0, 0);
  }
  const Index turns = table_.turns();
  stages.back()->open_reductions();
  parallel_for(plan_.stages[relay_.last].domain[0] * turns, resources_.threads(),
               [&](Index task, int worker) {
                 const Arena::Use use(resources_.arenas[worker]);
                 Worker& own = workers_[worker];
                 const Index sample = task / turns;
                 const Index turn = task % turns;
                 const bool follows_on = std::exchange(own.next_task, task + 1) == task && turn > 0;
                 move_trays(worker, sample, turn, follows_on);
                 for (int s = 0; s < length(stages); ++s) {
                   const auto start = timed ? Clock::now() : Clock::time_point{};
                   stages[s]->run_rows(worker, sample, table_.tiles(s, turn, follows_on));
                   if (timed)
                     own.seconds[s] += std::chrono::duration<double>(Clock::now() - start).count();
                 }
               });
  stages.back()->merge_reductions();
}

// The rows that are still needed move to a tray's start only when it is full.
void RelayRun::move_trays(int worker, Index sample, Index turn, bool follows_on) {
  for (int t = 0; t < length(relay_.trays); ++t) {
    const Tray& tray = relay_.trays[t];
    const Timetable::Held& held = table_.held(t, turn);
    Rows& rows = workers_[worker].trays[t];
    if (!follows_on) {
      // A micro-kernel may read a cell past its input.
      rows.data = rows.scratch.reserve(room_[t] * tray.pitch + kCell);
      rows.first = held.rows.begin;
    } else if (held.rows.end - rows.first > room_[t]) {
      const auto at = [&](Index row) { return rows.data + (row - rows.first) * tray.pitch; };
      const Index end = table_.held(t, turn - 1).rows.end;
      if (held.kept < end) std::copy(at(held.kept), at(end), rows.data);
      rows.first = held.kept;
    }
    const Index per_sample = plan_.placements[tray.values[0]].strides[0];
    resources_.trays[worker].data[t] = rows.data - rows.first * tray.pitch - sample * per_sample;
  }
}

double RelayRun::share(int stage) const {
  double own = 0;
  double all = 0;
  for (const Worker& worker : workers_) {
    own += worker.seconds[stage];
    all += std::reduce(worker.seconds.begin(), worker.seconds.end());
  }
  return all > 0 ? own / all : 0;
}

}  // namespace tailfuse::cpu
