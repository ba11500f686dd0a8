// The .tfg text form, as docs/graph-format.md defines it.
#pragma once

#include <string>
#include <string_view>

#include "ir/graph.h"

namespace tailfuse::ir {

inline constexpr int kFormatVersion = 1;

Graph parse(std::string_view text, std::string_view source);
bool is_valid_name(std::string_view name);
// Fails unless a `weights` line can hold this name, and it leads out of no folder.
void check_file_name(std::string_view name);

std::string print(const Graph& graph);
// What stands right of the "=" on the node's line.
std::string print_definition(const Graph& graph, Id id);

}  // namespace tailfuse::ir
