// What a plan's error budget covers, and when each call reads the sizes that it depends on.
#pragma once

#include "cpu/accuracy/meter.h"
#include "cpu/schedule/schedule.h"

namespace tailfuse::cpu {

struct Accounts {
  Accounts(const Schedule& plan, const Kernels& kernels);

  // Whether no contraction trades accuracy for speed.
  bool empty() const { return fast_layers == 0 && folds.empty(); }

  // A contraction that has taken in a sum.
  struct Fold {
    Id node = -1;
    int gauge = 0;  // Of its input.
  };

  // A gauge on a step of a stage, or on the node of its intake with this index.
  struct Inside {
    int gauge = 0;
    int index = 0;
  };

  struct Gate {
    Id node;
    OpenMeter meter;
    std::optional<int> in_intake{};  // Or else it lies in memory.
  };

  // What is read just before a stage, and while it runs.
  struct Round {
    std::vector<int> in_memory{};
    std::vector<Gate> gates{};
    std::vector<Id> weights{};  // Of these contractions.
    std::vector<Inside> in_intake{};
    std::vector<Inside> in_tiles{};
  };

  budget::Paths paths;
  std::vector<Meter> meters;  // For each gauge.
  std::vector<Round> rounds;  // For each stage, and one more after the last.
  std::vector<Fold> folds;
  int fast_layers = 0;
  double deviations = 0;    // Of the error in an output, that must fit the tolerance.
  double weight_share = 1;  // So much of the weights that are not frozen is read.
};

}  // namespace tailfuse::cpu
