// Holds a sample of one stage's results against the float64 reference, from the stage's own inputs.
// It is there to catch a broken kernel, so it allows for what rounding does to ill-conditioned
// data.
#pragma once

#include <map>

#include "cuda/driver/driver.h"
#include "cuda/policy.h"
#include "cuda/schedule/growth.h"
#include "tailfuse/program.h"

namespace tailfuse::cuda {

class StageCheck {
 public:
  // Made before the stage runs, which may overwrite an input. `buffers` are the plan's.
  StageCheck(const plan::Plan& plan, const Stage& stage, const Policy& policy,
             const std::vector<float*>& buffers, Handle stream);

  // After the stage has run. Throws KernelMismatch. Returns the results that it could not check,
  // because even one element would take the reference too long.
  std::vector<std::string> verify();

 private:
  struct HostCopy {
    std::vector<float> memory;
    Input view;
  };
  struct Sample {
    Id node = -1;
    Index position = 0;
    float got = 0;
  };

  Id copy_of(Id id, Rounding rounding = Rounding::none);
  Id restate(const Node& node, std::vector<Id> operands);
  void add_step(const Step& step);
  std::vector<Sample> draw(Id id, Index count) const;
  std::vector<double> expected(const std::vector<Sample>& samples) const;

  const plan::Plan& plan_;
  const Stage& stage_;
  const Policy& policy_;
  const std::vector<float*>& buffers_;
  Handle stream_;
  ir::Graph graph_;  // The stage in the ops that the reference knows.
  std::vector<HostCopy> sources_;
  std::map<Id, Id> restated_;
  std::map<Id, double> costs_;  // Of one element, in the reference's steps.
};

// The nearest number of 11 significant bits, by that rule.
float round_operand(float x, Rounding rounding);

}  // namespace tailfuse::cuda
