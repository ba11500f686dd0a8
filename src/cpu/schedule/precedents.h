// Networks repeat their layers, and one search serves all stages that are alike.
#pragma once

#include <map>

#include "cpu/schedule/passes.h"

namespace tailfuse::cpu {

class Precedents {
 public:
  // As choose_method, for all cores and under the plan's policy.
  void choose(const Schedule& plan, Stage& stage);

 private:
  void describe(const Schedule& plan, const Stage& stage);
  void describe(const Schedule& plan, Id id);
  void add(std::span<const Index> numbers);

  Shape key_;  // All that a method or the cost model may ask about a stage.
  std::map<Shape, Choice> known_;
};

}  // namespace tailfuse::cpu
