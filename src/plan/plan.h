// Where each value of a graph of primitives lives. A back end adds the stages that compute them.
#pragma once

#include "ir/graph.h"

namespace tailfuse::plan {

// Buffers are numbered: the graph's sources, its outputs, then the workspaces.
struct Placement {
  int buffer = -1;
  Shape strides{};
  Index offset = 0;
  // If there are any, they stand for the stride of axis 1. Such a value is stored, and never read.
  Shape channel_offsets{};
};

// A workspace may share memory with the one that its first stage reads last, if it starts at least
// so many floats below that one's start, or so many above.
struct Overlap {
  int input = -1;
  Index below = 1;
  Index above = 1;
};

struct Workspace {
  Index floats = 0;
  int first_stage = 0;
  int last_stage = 0;
  Index offset = 0;  // In the one allocation that holds them all.
  Overlap overlap{};
};

struct Plan {
  ir::Graph graph;
  std::vector<Placement> placements;  // For each node. Values that stay in tiles have no buffer.
  std::vector<Workspace> workspaces;
  Id last_contraction = -1;
  int first_workspace = 0;
};

}  // namespace tailfuse::plan
