// Which ops a convolution applies while it reads its input.
#pragma once

#include <map>

#include "cpu/schedule/schedule.h"

namespace tailfuse::cpu {

std::map<ir::Id, Intake> find_intakes(const Schedule& plan);

}  // namespace tailfuse::cpu
