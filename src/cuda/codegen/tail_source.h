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
  // What the tiles store for an open reduction: a fold, and the centre that it is taken about.
  struct Partials {
    ir::Id node = -1;
    Shape shape{};
    int folds = -1;
    int centres = -1;
  };

  std::string write_shift();
  void write_step(const Step& step);
  std::string layout_name(const Layout& layout);
  std::string define(const std::string& value);
  std::string operand(ir::Id id, const Held& user);
  std::string load(ir::Id id, const Shape& shape, const Shape& strides, const Held& user);
  Index reads_of(ir::Id id) const;
  std::string pointwise(ir::Id id, const std::string& formula);
  std::string bias(ir::Id id);
  std::string map(ir::Id id);
  std::string window(ir::Id id);
  bool pools_products(const ir::Node& pool) const;
  std::string closed_reduction(ir::Id id);
  void open_reduction(ir::Id id);
  std::string store_merged(ir::Id id, const std::string& name);

  ModuleWriter& writer_;
  const ir::Graph& graph_;
  const Tiling& tiling_;
  TileAxes axes_;
  std::vector<Layout> layouts_;
  std::map<ir::Id, std::string> names_;
  std::vector<Partials> partials_;
  ir::Id shifted_ = -1;           // The node that a convolution's `product` stands for.
  std::vector<ir::Id> absorbed_;  // What comes before that.
  int values_ = 0;
  std::string body_;
};

}  // namespace tailfuse::cuda
