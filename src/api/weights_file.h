// The file that holds a graph's stored params, by the rules of docs/graph-format.md.
#pragma once

#include <string>
#include <vector>

#include "base/input_file.h"
#include "ir/graph.h"

namespace tailfuse {

class WeightsFile {
 public:
  // Fails unless the file that the graph names, beside `graph_path`, holds every stored param.
  WeightsFile(const ir::Graph& graph, const std::string& graph_path);

  // Copies the values of a stored param of that graph.
  void read(const Node& param, Id id, void* into) const;

 private:
  std::string path_;
  InputFile file_;
  std::vector<Index> offsets_;  // By node.
};

}  // namespace tailfuse
