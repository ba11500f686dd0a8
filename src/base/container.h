// What a container lets this process use, from cgroups of either version.
#pragma once

#include <functional>
#include <limits>
#include <string>

#include "base/sizes.h"

namespace tailfuse {

struct ContainerLimits {
  static constexpr Index kNone = std::numeric_limits<Index>::max();

  Index cpus = kNone;  // The CPU quota, rounded up.
  Index memory_bytes = kNone;
};

// The tightest among the process's groups and their ancestors. `read` gives the text of a file, or
// "" if there is none.
ContainerLimits read_container_limits(const std::function<std::string(const std::string&)>& read);

// Those of this process, when it first asked.
const ContainerLimits& container_limits();

}  // namespace tailfuse
