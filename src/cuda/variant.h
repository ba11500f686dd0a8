// One rewritten graph at one set of strides, as modules and a layout of its workspace. Making one
// needs neither a GPU nor a compiler.
#pragma once

#include "cuda/codegen/module.h"
#include "cuda/schedule/schedule.h"

namespace tailfuse::cuda {

struct Variant {
  Variant(const ir::Graph& graph, const std::vector<Shape>& strides, const Target& target,
          const Policy& policy);

  static constexpr Index kNowhere = -1;

  Schedule schedule;
  std::vector<Module> modules;  // One for each stage.
  std::vector<bool> frozen;     // Whether the stage's packed weights outlast the call.
  // For each stage and slot, where in the workspace it lies, if it does.
  std::vector<std::vector<Index>> offsets;
  Index workspace_bytes = 0;
};

}  // namespace tailfuse::cuda
