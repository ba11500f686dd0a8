// Where each value of a graph of primitives lives. A back end adds the stages that compute them.
#pragma once

#include "ir/graph.h"

namespace tailfuse::plan {

// Buffers are numbered: the graph's sources, its outputs, then the workspaces. Strides and offsets
// count elements.
struct Placement {
  int buffer = -1;
  Shape strides{};
  Index offset = 0;
  // If there are any, they stand for the stride of axis 1. Such a value is stored, and never read.
  Shape channel_offsets{};
  Index spare_channels = 0;  // So many follow its own at each position, and nothing else uses them.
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

// What a back end likes for the values that follow from convolutions.
enum class Layouts : std::uint8_t { row_major, channels_last };

// Starts a plan: places the sources, the outputs, the joins and their views, and adds a copy
// wherever strides cannot express a reshape or a value cannot be written where it is wanted.
Plan place_boundary(ir::Graph graph, const std::vector<Shape>& strides, Layouts layouts);

// The strides that `id` has, or would get if a stage stored it that likes this axis innermost. With
// `waits`, the stage has a reduction that spans tiles.
Shape strides_for(const Plan& plan, Id id, int innermost, bool waits);

// What one stage reads from memory, and writes there.
struct Traffic {
  struct Write {
    Id node = -1;
    // Values of its shape, of which each tile has read all that it needs, and only its own part,
    // before it writes this one.
    std::vector<Id> may_replace{};
  };

  std::vector<Id> reads;
  std::vector<Write> writes;
};

// Once all stages are known, gives every stored value a buffer, and every workspace its life.
void assign_workspaces(Plan& plan, const std::vector<Traffic>& stages);

// Sets the offsets, and returns the floats that hold them all.
Index lay_out(std::vector<Workspace>& workspaces);

}  // namespace tailfuse::plan
