#include "rewrite/rewrite.h"

#include <array>

#include "rewrite/rules.h"

namespace tailfuse::rewrite {
namespace {

struct Pass {
  std::string_view name;  // Empty for a pass that cannot be turned off.
  Rule rule;
};

constexpr std::array kPasses = std::to_array<Pass>({
    {"drop_norm_addend", drop_norm_addend},
    {"", lower},
    {"sink_reshape", sink_reshape},
    {"hoist_max_pool", hoist_max_pool},
    {"fold_bias", fold_bias},
    {"multiply_by_reciprocal", multiply_by_reciprocal},
    {"hoist_avg_pool", hoist_avg_pool},
});

void check_names(const std::map<std::string, bool>& forced) {
  std::vector<std::string_view> known;
  for (const Pass& pass : kPasses) {
    if (!pass.name.empty()) known.push_back(pass.name);
  }
  known.insert(known.end(), {"winograd", "strassen"});  // The planner applies these.
  for (const auto& [name, on] : forced) {
    if (std::ranges::count(known, name) == 0)
      fail("option rewrites: unknown rewrite '", name, "'; the rewrites are ", join(known));
  }
}

}  // namespace

Result run(const ir::Graph& graph, const std::map<std::string, bool>& forced, bool allow_guards) {
  check_names(forced);
  Result result{.graph = graph, .guards = {}, .notes = {}};
  for (const Pass& pass : kPasses) {
    const auto setting = forced.find(std::string(pass.name));
    if (setting != forced.end() && !setting->second) continue;
    const int first_note = length(result.notes);
    Editor::apply(pass.rule, result, allow_guards);
    for (int i = first_note; i < length(result.notes); ++i) {
      result.notes[i] = concat(pass.name, ": ", result.notes[i]);
    }
  }
  return result;
}

}  // namespace tailfuse::rewrite
