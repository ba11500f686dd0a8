// Times the stages of one call, for a profile.
#pragma once

#include <chrono>
#include <mutex>

#include "cpu/schedule/schedule.h"
#include "tailfuse/profile.h"

namespace tailfuse::cpu {

class Stopwatch {
 public:
  // Where one thread notes its stages. Without a stopwatch it does nothing.
  struct Lane {
    Stopwatch* watch = nullptr;
    int thread = -1;
    int first_stage = 0;  // So many belong to earlier segments.

    double now() const { return watch != nullptr ? watch->now() : 0; }
    // Stage `index` of the plan has run, as `stage`.
    void note(const Schedule& plan, int index, const Stage& stage, double start,
              double seconds) const;
  };

  Profile finish(int threads) &&;

 private:
  double now() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::mutex mutex_;
  std::vector<StageProfile> stages_;
};

}  // namespace tailfuse::cpu
