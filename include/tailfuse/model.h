#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tailfuse/graph.h"

namespace tailfuse {

// A compiled graph that owns its stored weights, for the CPU. Copies are cheap, and any number of
// threads may run one at once.
class Model {
 public:
  // Reads a .tfg file and the weights file that it names, which are not needed afterwards. Stored
  // weights are packed once. `freeze` extends that to any params that the caller passes.
  static Model load(const std::string& path, const Options& options = {});

  std::vector<Port> inputs() const;  // The inputs, and the params that are not stored.
  std::vector<Port> outputs() const;
  // As Graph::dimensions, for one of those.
  std::vector<std::string> dimensions(const Port& port) const;
  Dtype port_dtype(const Port& port) const;
  // As Program::output_shapes, for the tensors that inputs() lists.
  std::vector<Shape> output_shapes(const std::vector<Shape>& inputs) const;

  // As Program::run, with the tensors that inputs() and outputs() list.
  void run(const std::vector<Input>& inputs, const std::vector<Output>& outputs,
           int threads = 0) const;
  void run_typed(const std::vector<TypedInput>& inputs, const std::vector<TypedOutput>& outputs,
                 int threads = 0) const;

  std::string explain() const;

 private:
  struct State;
  Model() = default;
  std::shared_ptr<const State> state_;
};

}  // namespace tailfuse
