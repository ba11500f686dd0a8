// Holds a sample of one stage's results against the float64 reference, from the stage's own inputs.
// It is there to catch a broken kernel, so it allows for what rounding does to ill-conditioned
// data.
#pragma once

#include <map>

#include "cuda/driver/driver.h"
#include "cuda/policy.h"
#include "cuda/restatement.h"
#include "cuda/schedule/growth.h"
#include "tailfuse/program.h"

namespace tailfuse::cuda {

class StageCheck {
 public:
  // Made before the stage runs, which may overwrite an input. `buffers` are the plan's.
  StageCheck(const plan::Plan& plan, const Stage& stage, const Policy& policy,
             const std::vector<void*>& buffers, Handle stream);

  // After the stage has run. Throws KernelMismatch. Returns the results that it could not check,
  // because even one element would take the reference too long.
  std::vector<std::string> verify();

 private:
  using Number = long double;  // It holds any element.
  struct Sample {
    Id node = -1;
    Index position = 0;
    Number got = 0;
  };

  Id copy_of(Id id, Rounding rounding = Rounding::none);
  void add_step(const Step& step);
  std::vector<Sample> draw(Id id, Index count) const;
  std::vector<Number> expected(const std::vector<Sample>& samples, bool rounds = false) const;
  // What else the samples may be, where a value lies so near a step that rounding decides its side.
  std::vector<std::vector<Number>> across_steps(const std::vector<Sample>& samples);

  const plan::Plan& plan_;
  const Stage& stage_;
  const Policy& policy_;
  const std::vector<void*>& buffers_;
  Handle stream_;
  Restatement restatement_;
  std::vector<std::vector<float>> memories_;  // Of its sources. Floats of 16 bits are widened.
  std::vector<TypedInput> sources_;
  std::map<Id, Id> restated_;
  std::map<Id, Id> compared_;   // The same, but before a rounding to 16 bits.
  std::map<Id, double> costs_;  // Of one element, in the reference's steps.
};

// The nearest number of 11 significant bits, or of a type of 16, by that rule.
float round_operand(float x, Rounding rounding);

}  // namespace tailfuse::cuda
