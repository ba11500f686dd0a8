#pragma once

#include <string>
#include <vector>

#include "tailfuse/graph.h"

namespace tailfuse {

// One run of one stage, which is one pass over memory.
struct StageProfile {
  int stage = 0;                // As `explain` numbers them, from 1.
  std::vector<Value> values{};  // Of the graph, which the stage computes or stands for.
  std::string ops{};            // What it runs once the graph is rewritten.
  Shape shape{};                // Of its first result.
  std::string algorithm{};      // Of its contraction, as it ran in this call. Else it is empty.
  int thread = -1;              // Which took this part of a split batch. With -1, all shared it.
  double start = 0;             // In seconds from the start of the call.
  double seconds = 0;
  double flops = 0;  // That the direct method needs.
  double bytes = 0;  // Of the tensors that it reads and writes.
};

// A stage appears once for each part of a split batch, and for each attempt of the error budget.
struct Profile {
  std::vector<StageProfile> stages{};
  double seconds = 0;  // Of the whole call.
  int threads = 1;
};

}  // namespace tailfuse
