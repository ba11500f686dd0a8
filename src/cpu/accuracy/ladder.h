// A stage as planned, and the same with methods that err less, each made when first needed.
#pragma once

#include "budget/paths.h"
#include "cpu/contraction/contractor.h"
#include "cpu/schedule/schedule.h"

namespace tailfuse::cpu {

class Ladder {
 public:
  struct Rung {
    explicit Rung(const Stage& chosen) : stage(chosen) {}

    // A patch's worst output matters less where it is summed with its neighbours.
    double error_that_counts(budget::Exposure exposure) const;

    const Stage& stage;
  };

  Ladder(const Schedule& plan, const Stage& stage) : plan_(plan), top_(stage) {}

  Rung& top() { return top_; }
  Rung& fastest_within(double relative_error);

 private:
  struct Lower {
    Stage stage;
    Rung rung{stage};
  };

  const Schedule& plan_;
  Rung top_;
  std::mutex mutex_;
  std::vector<double> errors_;
  std::map<double, std::unique_ptr<Lower>> lower_;
};

// By how much a few patches may exceed the size that the budget allows.
double headroom(budget::Exposure exposure, const Stage& stage);

// The sizes of a fast contraction's sums, in the screens' terms, going by a fixed sample of its
// input.
struct InputSample {
  double size_that_counts(budget::Exposure exposure, const Stage& stage, double peak) const;
  double largest_seen() const;

  double largest = 0;  // Among most of them. It is infinite where the screens could not tell.
  double typical = 0;
  // Some positions are equal. The direct method rounds those alike, so a later layer may cancel it.
  bool repeats = false;
};

InputSample sample_input(const ir::Graph& graph, const TileLayout& layout, const Stage& stage,
                         const ContractionOperands& operands);

}  // namespace tailfuse::cpu
