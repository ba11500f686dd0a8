// Tensors come from the pool, whose errors give the bytes needed. Tables and plans come from
// operator new, whose std::bad_alloc says nothing, and the public API turns it into OutOfMemory.
#pragma once

#include <string_view>

#include "ir/graph.h"

namespace tailfuse {

// Both first empty the pool, so that there is room for the message and for another try. `doing` is
// a verb, such as "running".
[[noreturn]] void fail_for_memory(std::string_view doing, const ir::Graph& graph);
[[noreturn]] void fail_for_memory(std::string_view doing, std::size_t text_bytes);

}  // namespace tailfuse
