// OpenMP's runtime ends the process when it cannot start a thread, so they are tried out first.
#pragma once

#include <cstddef>
#include <string_view>

namespace tailfuse {

// How many of `wanted` more threads the limits on memory and on processes let OpenMP start now.
int room_for_threads(int wanted);

// The bytes that a value of OMP_STACKSIZE stands for, or 0 if it is not one.
std::size_t stack_bytes(std::string_view text);

}  // namespace tailfuse
