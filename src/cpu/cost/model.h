// The cost model: rough cycle counts, good enough to rank methods and tiles. It changes no stage.
#pragma once

#include "cpu/schedule/schedule.h"

namespace tailfuse::cpu {

// A policy that hurries takes a rough search's word for a stage that is shorter than this.
inline constexpr double kCyclesWorthSearching = 2e6;

// A stage's time with its tile, and the choices that follow from that tile.
struct Estimate {
  double cycles = INFINITY;
  Extents task{};
  Loops loops{};
};

class CostModel {
 public:
  CostModel(const Schedule& plan, const Stage& stage, const Machine& machine);

  // The stage may differ from the constructor's in its tile.
  Estimate estimate(const Stage& stage) const;
  // With blocks, it takes this task where the other looks for the best.
  Estimate estimate(const Stage& stage, const Extents& task) const;

 private:
  // For one tile. The contraction's part is given.
  double tile_cycles(const Stage& stage, const Cost& cost) const;
  double crossing_cycles(const Stage& stage) const;
  Estimate best_blocks(const Stage& stage, Index most_tasks) const;
  Estimate with_blocks(const Stage& stage, const Extents& task, double per_tile) const;
  // How many tiles' time the stage takes, over the tiles of a task.
  double rounds(const Stage& stage, const Extents& task) const;
  void find_typical_tile(const Stage& stage) const;
  std::span<Range> ranges(int axis) const {
    return std::span(ranges_).subspan(axis * strides_.size(), strides_.size());
  }
  Piece piece(const Stage& stage) const;
  double cells(const Stage& stage, int step) const;

  const ir::Graph& graph_;
  Machine machine_;
  bool hurries_;
  std::vector<Axes> strides_;  // For each step, of what it loads or stores.
  Axes input_strides_;
  double cached_lines_ = 0;   // Of workspaces that it touches, and that the cores' own caches hold.
  double intake_cycles_ = 0;  // For each cell of the input.
  // A typical tile by axis and step, and the extents of the tile that it is for.
  mutable std::vector<Range> ranges_;
  mutable Axes tile_ = Axes(kMaxRank, -1);
  mutable std::vector<double> slot_cells_;  // Scratch.
};

}  // namespace tailfuse::cpu
