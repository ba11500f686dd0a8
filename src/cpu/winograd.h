// Winograd's algorithm on a tile: one matrix product for each point of each phase, whose results
// are transformed while they are still in the near caches.
#pragma once

#include <optional>

#include "cpu/direct.h"
#include "cpu/winograd_guard.h"
#include "cpu/winograd_input.h"

namespace tailfuse::cpu {

class WinogradContractor final : public Contractor {
 public:
  WinogradContractor(const TileLayout& layout, const plan::Stage& stage,
                     const ContractionOperands& operands);

  void fill(const Tile& tile) override;

 private:
  // A transformed axis. The last is level 0, whose points are outermost.
  struct Level {
    int axis = 0;
    plan::WinogradAxis cut;
    Index inner_outputs = 1;  // The product of the outputs of deeper levels.
    Index phase = 0;          // The current one.
    Scratch scratch{};
    float* results = nullptr;  // [point][outputs of deeper levels][block][row][16]
  };

  bool next_phase();
  void schedule(int level, Index point, Index slot);

  void fill_group(const Tile& tile, Index group);
  void place_patches(const Tile& tile);
  void find_runs(const plan::Taps& taps);
  Index divert_failures(const Tile& tile, Index index, const plan::Taps& taps);
  void multiply_panel(const Tile& tile, Index start);
  Transform gather(int level);
  void multiply_points(Index count, float* out, Index out_per_point);
  void scatter(const Tile& tile, Index start, const Transform& transform);

  TileLayout layout_;
  const plan::Stage& stage_;
  const plan::Contraction& contraction_;
  const ContractionOperands& operands_;
  Index weights_per_block_;
  int direct_axis_ = -1;
  std::vector<Level> levels_;
  // Every point of every phase in the order of their products, and the first again. The inputs are
  // counted in points, and in floats for the current grid.
  std::vector<CellPoint> schedule_;
  std::vector<CellPoint> points_;

  PatchGrid grid_;
  Index group_ = -1;  // With the grid, what input_ holds.
  WinogradInput input_;
  WinogradGuard guard_;
  std::optional<DirectContractor> direct_;

  std::vector<Patch> placed_;
  std::vector<Patch> patches_;  // The same, less those that fail the guard.
  std::vector<CellRun> runs_;

  Range rows_;    // Of the current products.
  Range blocks_;  // Likewise.
  RowSplit split_;
  Index next_point_ = 0;
};

}  // namespace tailfuse::cpu
