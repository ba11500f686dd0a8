// Which ops a convolution applies while it reads its input.
#pragma once

#include <map>

#include "plan/plan.h"

namespace tailfuse::plan {

std::map<ir::Id, Head> find_heads(const Plan& plan);

}  // namespace tailfuse::plan
