// What the planner may do beyond multiplying directly.
#pragma once

#include <cmath>
#include <cstdint>
#include <map>
#include <string>

namespace tailfuse::plan {

enum class Use : std::uint8_t { never, if_it_pays, wherever_possible };

struct Policy {
  Use winograd = Use::never;
  Use strassen = Use::never;
  Use stream_weights = Use::never;
  Use split_batch = Use::never;
  Use overwrite_input = Use::never;
  bool writes_through = true;
  bool frozen = false;           // Packing a param costs nothing, for it happens once.
  bool probed = false;           // The last output is only tested for being finite.
  double most_error = INFINITY;  // Of an algorithm, in the terms of `relative_error`.
};

// The CPU's policy under the option `rewrites`.
inline Policy policy_for(const std::map<std::string, bool>& forced, bool frozen) {
  const auto use = [&](const char* name) {
    const auto setting = forced.find(name);
    if (setting == forced.end()) return Use::if_it_pays;
    return setting->second ? Use::wherever_possible : Use::never;
  };
  // Each part would fold and pack the weights again, unless they are frozen.
  const bool may_split = frozen || forced.contains("split_batch");
  return {.winograd = use("winograd"),
          .strassen = use("strassen"),
          .stream_weights = use("stream_weights"),
          .split_batch = may_split ? use("split_batch") : Use::never,
          .overwrite_input = use("overwrite_input"),
          .frozen = frozen};
}

}  // namespace tailfuse::plan
