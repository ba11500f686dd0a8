// How a rounding error travels from some contractions to the outputs: what the graph alone says.
#pragma once

#include <optional>

#include "ir/graph.h"

namespace tailfuse::budget {

// A value whose size a slope depends on. It is read for each index along `axis`, or whole if -1.
struct Gauge {
  Id node = -1;
  int axis = -1;
};

struct Factor {
  int gauge = 0;
  double power = 1;
  bool leaks = false;  // It is the slope below 0 only, and the slope above is 1.
};

// Which channels of an operand become which of its user. With a count of 0, none keeps its place.
struct Channels {
  Index count = 0;
  Index in_user = 0;
  Index in_operand = 0;
  Index step = 1;  // In the operand.
};

// What independent errors in an operand do to its user.
struct Link {
  Id user = -1;
  Id operand = -1;
  double steepest = 1;
  double typical = 1;  // The root of the slope's mean square.
  std::vector<Factor> factors{};
  Channels channels{};
  // If the user is a gate: the slope where it is shut. `typical` takes it to be half open.
  std::optional<double> shut{};
  bool weighted = false;  // The user is a contraction, and the operand its input.
  bool mixes = false;     // Each element of the user sums the errors of many channels.
};

// What the most direct path from a value to an output does with the error of one element.
enum class Exposure : std::uint8_t {
  averaged,  // It sums it with those of other channels, and of all positions.
  blurred,   // It sums it with those of other channels, and of its neighbours.
  mixed,     // It sums it with those of other channels.
  shown
};

struct Paths {
  std::vector<Link> links;  // All links to a value come before those from it.
  std::vector<Gauge> gauges;
  std::vector<Id> outputs;
  std::vector<Index> channels;  // For each node, how many are told apart,
  std::vector<int> axes;        // and along which axis, or -1.
  std::vector<Exposure> exposures;
  std::vector<bool> mixed;  // For each node, whether any path sums its channels.
  // For each node, whether a norm or a long sum follows. Those tell errors apart by their pattern:
  // a norm removes one that all positions share, and a sum adds it up.
  std::vector<bool> patterned;
};

// From the contractions `origins` to `outputs`, in a graph of primitives.
Paths find_paths(const ir::Graph& graph, const std::vector<Id>& origins,
                 const std::vector<Id>& outputs);

}  // namespace tailfuse::budget
