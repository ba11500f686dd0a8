#pragma once

#include <stdexcept>

namespace tailfuse {

// A bad graph, shape, option or buffer. The message names the place and the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An allocation failed, and the program stays usable. For a tensor, the message gives the bytes
// needed; for the smaller tables of a graph or plan, it gives the size of the graph.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

// A CUDA kernel's first results differed from the reference's, and no other kernel could stand in.
class KernelMismatch : public Error {
 public:
  using Error::Error;
};

}  // namespace tailfuse
