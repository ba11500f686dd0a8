// The choice of a method for a stage's contraction.
#pragma once

#include "cpu/schedule/schedule.h"

namespace tailfuse::cpu {

struct Offer {
  bool is_forced = false;
  Methods methods{};
};

// What each algorithm offers that the policy does not rule out. The direct one's come first.
std::vector<Offer> offers(const Schedule& plan, const Stage& stage, const Policy& policy);

// Gives the stage this method, without a tile yet.
void adopt(const Schedule& plan, std::shared_ptr<const Method> method, Stage& stage);

// Gives the stage its cheapest method, if it has a contraction, and a tile to go with that.
void choose_method(const Schedule& plan, const Machine& machine, const Policy& policy,
                   Stage& stage);

}  // namespace tailfuse::cpu
