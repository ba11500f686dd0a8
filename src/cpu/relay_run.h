// Runs the stages of a relay together, call after call.
#pragma once

#include "cpu/schedule/timetable.h"
#include "cpu/stage_run.h"

namespace tailfuse::cpu {

class RelayRun {
 public:
  RelayRun(const Schedule& plan, const Relay& relay, CallResources& resources);

  // The stages have been prepared. If it is `timed`, it finds out each one's share of the time.
  void run(std::span<StageRun* const> stages, bool timed);
  double share(int stage) const;

 private:
  struct Rows {
    Scratch scratch{};
    float* data = nullptr;
    Index first = 0;
  };
  struct alignas(64) Worker {
    Index next_task = -1;  // That could go on from its latest.
    std::vector<Rows> trays;
    std::vector<double> seconds;
  };

  void move_trays(int worker, Index sample, Index turn, bool follows_on);

  const Schedule& plan_;
  const Relay& relay_;
  CallResources& resources_;
  Timetable table_;
  std::vector<Index> room_;  // For each tray, in rows.
  std::vector<Worker> workers_;
};

}  // namespace tailfuse::cpu
