// Runs a graph segment by segment, at any sizes. A new size plans only the kinds that follow it.
#pragma once

#include <functional>

#include "base/fork.h"
#include "base/latest.h"
#include "cpu/executable.h"
#include "cpu/schedule/segments.h"

namespace tailfuse::cpu {

class Segmented {
 public:
  using Planner = std::function<std::shared_ptr<const Executable>(
      ir::Graph, const std::vector<Shape>& strides)>;
  using Visit = std::function<void(const Executable&, std::span<void* const> buffers)>;

  // For the sources and then the outputs of the whole graph.
  struct Call {
    const Shape& sizes;
    const std::vector<Shape>& strides;
    std::span<void* const> buffers;  // It is empty if nothing is to run.
    Shape key;                       // All else that the planner goes by.
    bool shares_plans;               // If not, each plan stands for its own segment's nodes.
  };

  Segmented(ir::Graph graph, std::vector<Segment> segments);

  // Visits each segment's plan in turn.
  void walk(const Call& call, const Planner& planner, const Visit& visit) const;

 private:
  struct Plan {
    Shape key;
    std::vector<Axes> made;  // The shapes of the segment's results, and then of its outputs.
    std::shared_ptr<const Executable> executable;
  };
  struct Plans {
    std::once_flag once;
    std::deque<Latest<Plan>> by_kind;  // Then by segment, for those that are not shared.
  };

  std::vector<std::shared_ptr<const Plan>> find_plans(const Call& call,
                                                      const Planner& planner) const;
  Plan make_plan(const Segment& segment, std::span<const Axes> sources, const Call& call,
                 const Planner& planner) const;
  int place_of_output(int output) const { return length(whole_.sources()) + output; }

  ir::Graph whole_;  // At its example sizes. Most segments need no others, so it is never resized.
  std::vector<Segment> segments_;
  std::vector<int> ends_;  // For each node, its place among the sources and outputs, or -1.
  ForkSafe<Plans> plans_;
};

}  // namespace tailfuse::cpu
