// All the kernels of a graph at one set of strides.
//
// Some rewrites hold only for certain values of an input. Reading those on the host would stall
// the stream, so a small kernel tests them and opens one of two gates. The kernels of both variants
// are launched, and those behind the shut gate return at once. If the first variant has
// a probe, a second small kernel follows it, and opens the other gate if the probe is not finite.
#pragma once

#include <map>

#include "cuda/variant.h"
#include "rewrite/rewrite.h"

namespace tailfuse::cuda {

// The graph as it holds for any input, and before that, if it is worth the launches, a guarded one.
std::vector<rewrite::Result> rewrite_for_gpu(const ir::Graph& graph,
                                             const std::map<std::string, bool>& forced,
                                             const Policy& policy);

struct Blueprint {
  Blueprint(const std::vector<rewrite::Result>& rewritten, const std::vector<Shape>& strides,
            const Target& target, const Policy& policy);

  std::vector<const Module*> modules() const;  // The variants' in order, then any guard.

  std::vector<Variant> variants;
  std::optional<Module> guard;
  Index gates_offset = 0;  // In the workspace, which the variants share.
  Index workspace_bytes = 0;
  // Those of all stages, in order. A graph that has any has one variant.
  std::vector<Complaint> complaints;
  std::vector<int> first_complaints;  // For each stage.
  Index rejections_offset = 0;        // The workspace has one for each complaint.
};

// Rewrites, stages, tiles, launches and the roofline, as text for people. It compiles the kernels
// to learn their registers, and says why if it cannot.
std::string describe(const std::vector<rewrite::Result>& rewritten, const Blueprint& blueprint,
                     const Target& target);

}  // namespace tailfuse::cuda
