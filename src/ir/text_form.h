// The .tfg text form, as docs/graph-format.md defines it.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "ir/graph.h"

namespace tailfuse::ir {

inline constexpr int kFormatVersion = 4;

// The first that has all which the graph uses. It is written as that, so that older releases read
// it.
int least_version(const Graph& graph);

Graph parse(std::string_view text, std::string_view source);
// Whole numbers and dimensions, with + - * // % and brackets. `find` gives a name's dimension.
using FindDimension = std::function<int(std::string_view name)>;
Formula parse_formula(std::string_view text, const FindDimension& find);
Requirement parse_requirement(std::string_view text, const FindDimension& find);

// Quotes a token for a message, without letting a binary file garble the terminal.
std::string quote(std::string_view token);
bool is_valid_name(std::string_view name);
// Fails unless a `weights` line can hold this name, and it leads out of no folder.
void check_file_name(std::string_view name);

std::string print(const Graph& graph);
// What stands right of the "=" on the node's line.
std::string print_definition(const Graph& graph, Id id);

}  // namespace tailfuse::ir
