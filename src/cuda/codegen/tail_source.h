// Writes a tile's tail with the primitives of kernels/tail.h.
#pragma once

#include <map>

#include "cuda/codegen/module.h"
#include "cuda/schedule/tiling.h"

namespace tailfuse::cuda {

class TailWriter {
 public:
  // Declares `struct Tail`.
  TailWriter(ModuleWriter& writer, const Tiling& tiling);

  // Adds the launches that merge the tiles' partial results.
  void add_merges();

 private:
  // What the tiles store for an open reduction: a result, and the centre that it is taken about.
  struct Partials {
    Id node = -1;
    Shape shape{};
    int results = -1;
    int centres = -1;
  };

  std::string write_shift();
  void write_step(const Step& step);
  std::string layout_name(const Layout& layout);
  std::string define(const std::string& value);
  std::string operand(Id id, const Held& user);
  std::string load(Id id, const Shape& shape, const Shape& strides, const Held& user);
  Index reads_of(Id id) const;
  std::string pointwise(Id id, const std::string& formula);
  std::string bias(Id id);
  std::string map(Id id);
  std::string window(Id id);
  bool pools_products(const Node& pool) const;
  std::string closed_reduction(Id id);
  void open_reduction(Id id);
  std::string store_merged(Id id, const std::string& name);

  ModuleWriter& writer_;
  const ir::Graph& graph_;
  const Tiling& tiling_;
  TileAxes axes_;
  std::vector<Layout> layouts_;
  std::map<Id, std::string> names_;
  std::vector<Partials> partials_;
  Id shifted_ = -1;           // The node that a convolution's `product` stands for.
  std::vector<Id> absorbed_;  // What comes before that.
  int values_ = 0;
  std::string body_;
};

}  // namespace tailfuse::cuda
