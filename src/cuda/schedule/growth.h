// A stage on a GPU, and which nodes join it.
#pragma once

#include <functional>

#include "plan/agenda.h"
#include "plan/plan.h"

namespace tailfuse::cuda {

struct Step {
  Id node = -1;
  bool loaded = false;  // It is read from memory, and not computed.
  bool stored = false;
  bool open = false;  // It spans tiles, whose parts a later launch merges.
};

inline bool computes(const Step& step) { return !step.loaded; }

struct Stage {
  Id seed = -1;  // The first node that it computes.
  std::vector<Step> steps{};
};

struct Progress {
  const plan::Plan& plan;
  plan::Agenda agenda;
};

// The stage that starts at `seed`, with loads and computed steps in order. It takes each later node
// whose operands are at hand and that `accept` agrees to.
Stage grow(const Progress& progress, Id seed, const std::function<bool(Id)>& accept);

}  // namespace tailfuse::cuda
